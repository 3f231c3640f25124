name: pytest-recbench
description: Gate a change on its benchmarks, paired with the merge base.

inputs:
  args:
    description: pytest's arguments. They must name the devices.
    default: benchmarks/ --recbench-cpus 2
  install:
    description: >
      Commands that install the project. By default it is requirements.txt, if there is one, and
      then the project itself, if it is a package.
    default: ""
  plugin:
    description: What pip is to install if the project brings no recbench. By default, this action's own.
    default: ""
  python-version:
    description: The Python to set up. Leave it empty to use the runner's own.
    default: "3.11"
  against:
    description: The branch or commit to pair with. By default, what the change would be merged into.
    default: ""
  name:
    description: Names the comment and the artifact. Give each job of a workflow its own.
    default: benchmarks
  comment:
    description: Whether to keep a comment on the pull request up to date.
    default: "true"

# Inputs reach the scripts as variables alone, so that no branch name is ever read as code.
runs:
  using: composite
  steps:
    - if: inputs.python-version != ''
      uses: actions/setup-python@v5
      with:
        python-version: ${{ inputs.python-version }}

    - name: Install
      shell: bash
      env:
        ARGS: ${{ inputs.args }}
        INSTALL: ${{ inputs.install }}
        NAME: ${{ inputs.name }}
        PLUGIN: ${{ inputs.plugin }}
      run: |
        out="$RUNNER_TEMP/recbench-$NAME"
        rm -rf "$out" && mkdir -p "$out"
        # A run that ends before its report must not leave the last green comment standing.
        echo "### recbench: the run failed before it had any result; see the job's log" > "$out/summary.md"
        if [ -n "$INSTALL" ]; then
          bash -eo pipefail -c "$INSTALL"
        else
          if [ -f requirements.txt ]; then python -m pip install -r requirements.txt; fi
          # It must be editable, or both sides of the pair would import the same copy.
          if [ -f setup.py ] || grep -qsE '^\[(project|build-system)\]' pyproject.toml; then
            python -m pip install -e .
          fi
        fi
        python -m pytest_recbench --version || python -m pip install "${PLUGIN:-$GITHUB_ACTION_PATH}"
        # TorchRec brings FBGEMM's CUDA build, which the doctor replaces only if it is told to.
        case "$ARGS" in
          *--recbench-cpus* | *--recbench-simulate*) python -m pytest_recbench doctor --fix --build cpu ;;
          *) python -m pytest_recbench doctor --fix ;;
        esac

    - name: Pair with the merge base
      shell: bash
      env:
        ARGS: ${{ inputs.args }}
        NAME: ${{ inputs.name }}
        AGAINST: ${{ inputs.against || github.base_ref || github.event.merge_group.base_sha || github.event.before }}
      run: |
        out="$RUNNER_TEMP/recbench-$NAME"
        if [ -z "${AGAINST//0/}" ]; then
          echo "::error::This event has nothing to pair with. Set the action's input 'against'."
          exit 1
        fi
        if [ "$(git rev-parse --is-shallow-repository)" = true ]; then
          git fetch --quiet --no-tags --unshallow origin "$(git rev-parse HEAD)"
        fi
        git fetch --quiet --no-tags origin --end-of-options "$AGAINST"
        base=$(git merge-base HEAD FETCH_HEAD)
        xargs -r printf '%s\0' <<< "$ARGS" > "$RUNNER_TEMP/recbench-$NAME.args"
        mapfile -d '' words < "$RUNNER_TEMP/recbench-$NAME.args"
        # Git keeps no folder whose last benchmark was removed, and pytest refuses a missing one.
        for word in "${words[@]}"; do
          if [ ! -e "$word" ] && [ "$(git cat-file -t "$base:./$word" 2>/dev/null)" = tree ]; then
            mkdir -p -- "$word"
          fi
        done
        python -m pytest --recbench-strict --recbench-against="$base" \
          --recbench-json="$out/results.json" --recbench-html="$out/report.html" \
          --recbench-markdown="$out/summary.md" "${words[@]}"

    - name: Write the summary and the comment
      if: ${{ !cancelled() }}
      shell: bash
      env:
        NAME: ${{ inputs.name }}
        COMMENT: ${{ inputs.comment }}
        PLUGIN: ${{ inputs.plugin }}
        PULL_REQUEST: ${{ github.event.pull_request.number }}
        GITHUB_TOKEN: ${{ github.token }}
      run: |
        summary="$RUNNER_TEMP/recbench-$NAME/summary.md"
        [ -f "$summary" ] || exit 0
        cat "$summary" >> "$GITHUB_STEP_SUMMARY"
        results="$RUNNER_TEMP/recbench-$NAME/results.json"
        if [ -f "$results" ]; then
          python -m pytest_recbench report "$results" --annotations || echo "::warning::No lines were marked."
        fi
        if [ "$COMMENT" = true ] && [ -n "$PULL_REQUEST" ]; then
          # If the project failed to install, that is to be said too.
          python -m pytest_recbench --version || python -m pip install "${PLUGIN:-$GITHUB_ACTION_PATH}" || true
          # A fork's token may not comment, and that is no reason to fail its change.
          python -m pytest_recbench comment "$summary" --pull-request="$PULL_REQUEST" --name="$NAME" ||
            echo "::warning::The comment was not written. The job's summary has the same text."
        fi

    - if: ${{ !cancelled() }}
      uses: actions/upload-artifact@v4
      with:
        name: recbench-${{ inputs.name }}
        path: ${{ runner.temp }}/recbench-${{ inputs.name }}
        if-no-files-found: ignore
        overwrite: true
