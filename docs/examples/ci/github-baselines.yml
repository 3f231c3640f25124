# Started by hand: records baselines on the GPU runner, and proposes them in a pull request.
#
# It needs the secret BASELINES_TOKEN, a token that may write contents and pull requests. With the
# job's own token, the pull request would start no checks.
name: update baselines

on: workflow_dispatch

permissions:
  contents: read

jobs:
  update:
    runs-on: [self-hosted, gpu]
    steps:
      - uses: actions/checkout@v5
        with:
          token: ${{ secrets.BASELINES_TOKEN }}
          fetch-depth: 0 # Only then can an update tell which benchmarks have changed.
      # This must install pytest-recbench, and the project too if it is a package.
      - run: python -m pip install -r requirements.txt
      - run: >
          pytest benchmarks/ --gpus 8 --recbench-strict --recbench-update --recbench-prune
          --recbench-markdown summary.md
      - id: push
        run: |
          git add baselines
          git diff --cached --quiet && exit 0
          git switch -c "baselines-$GITHUB_RUN_ID"
          git -c user.name=recbench -c user.email=recbench@example.invalid commit -m "Update baselines"
          git push -u origin HEAD
          echo "pushed=true" >> "$GITHUB_OUTPUT"
      - if: steps.push.outputs.pushed
        uses: actions/github-script@v8
        with:
          github-token: ${{ secrets.BASELINES_TOKEN }}
          script: |
            await github.rest.pulls.create({
              ...context.repo,
              base: process.env.GITHUB_REF_NAME,
              head: `baselines-${context.runId}`,
              title: "Update baselines",
              body: require("fs").readFileSync("summary.md", "utf8"),
            })
