# Copy this to .github/workflows/. Start it once by hand with "init", to begin the history.
name: storage
on:
  schedule: [{ cron: "0 3 * * *" }]
  workflow_dispatch:
    inputs:
      init: { description: Start the history, type: boolean }
      accept: { description: The reason for an intended change, type: string }
concurrency: storage
jobs:
  gate:
    runs-on: self-hosted
    steps:
      - uses: actions/checkout@v4
        with: { submodules: true }
      - uses: actions/setup-python@v5
        with: { python-version: "3.12" }
      - uses: ./tools/ckptbench
        with:
          target: /mnt/checkpoints
          baseline: s3://ci-history/nightly
          init: ${{ inputs.init }}
          accept: ${{ inputs.accept }}
          gate-options: --fail-above 50%
      - if: always()
        uses: actions/upload-artifact@v4
        with: { name: storage, path: ckptbench-results }
