name: ckptbench
description: >
  Drill a training job, or benchmark storage and gate the result.
  It installs ckptbench into the current Python, and writes its reports to ckptbench-results/.
inputs:
  drill:
    description: The training command to drill, with {folder} where it saves. Without it, storage is gated.
  target:
    description: The folder or bucket prefix to use.
    default: ckptbench-scratch
  options:
    description: More options for `ckptbench drill` or `ckptbench run`, as you would type them in a shell.
  baseline:
    description: The history to gate against. A run that passes is added to it.
  init:
    description: Set this to true once, to start the history.
  accept:
    description: The reason for an intended change, which makes this run the new baseline.
  gate-options:
    description: More options for `ckptbench gate`, such as budgets, as you would type them in a shell.
runs:
  using: composite
  steps:
    - name: Install ckptbench
      shell: bash
      run: python -m pip install --quiet "$GITHUB_ACTION_PATH"
    - name: Drill the job
      if: inputs.drill != ''
      shell: bash
      env:
        CKPTBENCH_TARGET: ${{ inputs.target }}
        OPTIONS: ${{ inputs.options }}
        DRILL: ${{ inputs.drill }}
      run: |
        mkdir -p ckptbench-results
        eval "ckptbench drill -o ckptbench-results/drill.json -o ckptbench-results/drill.xml $OPTIONS -- $DRILL"
    - name: Benchmark and gate the storage
      if: inputs.drill == ''
      shell: bash
      env:
        CKPTBENCH_TARGET: ${{ inputs.target }}
        OPTIONS: ${{ inputs.options }}
        BASELINE: ${{ inputs.baseline }}
        INIT: ${{ inputs.init == 'true' && '--init' || '' }}
        ACCEPT: ${{ inputs.accept }}
        GATE_OPTIONS: ${{ inputs.gate-options }}
      run: |
        mkdir -p ckptbench-results
        eval "run_options=($OPTIONS) gate_options=($GATE_OPTIONS)"
        ckptbench run --label commit="$GITHUB_SHA" "${run_options[@]}" \
          -o ckptbench-results/run.json -o ckptbench-results/run.html
        ckptbench gate ckptbench-results/run.json -o ckptbench-results/gate.xml "${gate_options[@]}" \
          ${BASELINE:+--baseline "$BASELINE" --record} $INIT ${ACCEPT:+--accept "$ACCEPT"}
