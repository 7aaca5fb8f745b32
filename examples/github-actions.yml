# Copy to .github/workflows/opparity.yml. It expects requirements.txt to pin torch, onnxscript,
# onnxruntime and opparity, and a baseline of the suite `all` in baselines/.
name: opparity

on:
  pull_request:
  schedule:
    - cron: "17 4 * * 1"

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2]
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.14"
      - run: pip install -r requirements.txt
      - name: Upgrade to the latest releases
        if: github.event_name == 'schedule'
        run: pip install --upgrade torch onnx onnxscript onnxruntime
      # Exit status 1 means failing cases, which the gate job compares with the baseline.
      # Exit status 2 means that the run itself failed.
      - run: >
          opparity check --suite all --shard ${{ matrix.shard }}/2
          --json part-${{ matrix.shard }}.json || test $? -eq 1
      - uses: actions/upload-artifact@v7
        with:
          name: part-${{ matrix.shard }}
          path: part-*.json

  gate:
    needs: check
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.14"
      - run: pip install -r requirements.txt
      - uses: actions/download-artifact@v8
        with:
          merge-multiple: true
      - run: >
          opparity report part-*.json --baseline baselines
          --markdown "$GITHUB_STEP_SUMMARY" --html opparity.html --json results.json
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: report
          path: |
            opparity.html
            results.json
