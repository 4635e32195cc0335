# Copy this to .github/workflows/.
name: drill
on: pull_request
jobs:
  drill:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with: { submodules: true }
      - uses: actions/setup-python@v5
        with: { python-version: "3.12" }
      - run: pip install . # your own project
      - uses: ./tools/ckptbench
        with:
          drill: python train.py --output {folder}
          options: --when every --time-limit 10min
      - if: always()
        uses: actions/upload-artifact@v4
        with: { name: drill, path: ckptbench-results }
