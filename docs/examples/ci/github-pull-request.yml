# Replace OWNER and REF with the repository and the commit from which you install the plugin.
on: [pull_request, merge_group]
permissions: {contents: read, pull-requests: write}
concurrency: {group: "${{ github.workflow }}-${{ github.ref }}", cancel-in-progress: true}
jobs:
  benchmarks:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: OWNER/pytest-recbench@REF
        with: {args: benchmarks/ --recbench-cpus 2}
