# A check against the baselines every night, kept on a branch. Make that once, with
#   git switch --orphan recbench-history && git commit --allow-empty -m Start && git push origin HEAD
name: nightly benchmarks

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: write

concurrency: recbench-history

jobs:
  history:
    runs-on: [self-hosted, gpu]
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # Benchmarks are timed beside their baselines' commits.
      - uses: actions/checkout@v5
        with:
          ref: recbench-history
          path: .history
      # This must install pytest-recbench, and the project too if it is a package.
      - run: python -m pip install -r requirements.txt
      - run: >
          pytest benchmarks/ --gpus 8 --recbench-strict --recbench-history .history
          --recbench-json results.json --recbench-html report.html
      - if: always()
        working-directory: .history
        run: |
          git add .
          git -c user.name=recbench -c user.email=recbench@example.invalid commit --allow-empty -m "Run of $GITHUB_SHA"
          git push
          recbench history .
      - if: always()
        uses: actions/upload-artifact@v6
        with:
          name: nightly
          path: |
            results.json
            report.html
