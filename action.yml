name: pytest-recbench
description: Gate a change on its benchmarks, paired with the merge base.

inputs:
  args:
    description: pytest's arguments. They must name the devices.
    default: benchmarks/ --recbench-cpus 2
  install:
    description: >
      Commands that install the project. By default it is uv.lock, if there is one. Otherwise it is
      requirements.txt, and then the project itself, if it is a package.
    default: ""
  plugin:
    description: What pip is to install if the project brings no recbench. By default, this action's own.
    default: ""
  python-version:
    description: The Python to set up. Leave it empty to use the runner's own, with its packages.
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
      uses: actions/setup-python@v6
      with:
        python-version: ${{ inputs.python-version }}

    - name: Find the merge base
      id: start
      shell: bash
      env:
        ARGS: ${{ inputs.args }}
        NAME: ${{ inputs.name }}
        AGAINST: ${{ inputs.against || github.base_ref || github.event.merge_group.base_sha || github.event.before }}
      run: |
        artifact="recbench-${NAME//[\"\/\\:<>|*?[:cntrl:]]/-}"
        # The runner cannot remove what a container's root has left, so the next job does.
        work="$RUNNER_TEMP/recbench.$(id -u).$(cksum <<< "$NAME" | cut -d ' ' -f 1)"
        out="$RUNNER_TEMP/$artifact"
        printf '%s\n' "artifact=$artifact" "work=$work" "out=$out" >> "$GITHUB_OUTPUT"
        rm -rf "$out" "$work" && mkdir -p "$out" "$work"
        # A run that ends before its report must not leave the last green comment standing.
        echo "### recbench: the run failed before it had any result; see the job's log" > "$out/summary.md"
        xargs -r printf '%s\0' <<< "$ARGS" > "$work/args"
        if [ -z "${AGAINST//0/}" ]; then
          echo "::error::This event has nothing to pair with. Set the action's input 'against'."
          exit 1
        fi
        # In a container, the checkout belongs to another user.
        git rev-parse 2> /dev/null || git config --global --add safe.directory "$PWD"
        if [ "$(git rev-parse --is-shallow-repository)" = true ]; then
          git fetch --quiet --no-tags --unshallow origin "$(git rev-parse HEAD)"
        fi
        git fetch --quiet --no-tags origin --end-of-options "$AGAINST"
        base=$(git merge-base HEAD FETCH_HEAD)
        echo "base=$base" >> "$GITHUB_OUTPUT"

    - name: Install
      shell: bash
      env:
        ARGS: ${{ inputs.args }}
        INSTALL: ${{ inputs.install }}
        PLUGIN: ${{ inputs.plugin }}
        PYTHON_VERSION: ${{ inputs.python-version }}
        BASE: ${{ steps.start.outputs.base }}
        WORK: ${{ steps.start.outputs.work }}
      run: |
        runners_python=$(command -v python)
        mapfile -d '' words < "$WORK/args"
        case "$ARGS" in *--recbench-cpus* | *--recbench-simulate*) on_cpu=true ;; esac

        # Each job gets new environments, since a self-hosted runner keeps what is installed.
        enter_new_environment() {
          "$runners_python" -m venv "$1"
          if [ -z "$PYTHON_VERSION" ]; then
            # It also has the runner's packages, and their commands, such as torchrun.
            packages=$("$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
            "$runners_python" -c 'import sys; [print(f"import site; site.addsitedir({p!r})") for p in sys.path if p.endswith("-packages")]' > "$packages/runner.pth"
            scripts=$("$runners_python" -c 'import sysconfig; print(sysconfig.get_path("scripts"))')
            for script in "$scripts"/*; do
              copy="$1/bin/${script##*/}"
              if [ ! -e "$copy" ] && grep -qsI '^#!.*python' "$script"; then
                { echo "#!$1/bin/python"; tail -n +2 "$script"; } > "$copy" && chmod +x "$copy"
              fi
            done
          fi
          export VIRTUAL_ENV="$1" UV_PROJECT_ENVIRONMENT="$1" PATH="$1/bin:$PATH:$WORK/uv/bin"
        }

        install_project() {
          if [ -n "$INSTALL" ]; then
            bash -eo pipefail -c "$INSTALL"
          elif [ -f uv.lock ]; then
            command -v uv || python -m pip install --target "$WORK/uv" uv
            uv sync --frozen
          else
            if [ -f requirements.txt ]; then python -m pip install -r requirements.txt; fi
            # It must be editable, or both sides of the pair would import the same copy.
            if [ -f setup.py ] || grep -qsE '^\[(project|build-system)\]' pyproject.toml; then
              python -m pip install -e .
            fi
          fi
          python -m pip --version || python -m ensurepip # uv may have made the environment anew.
        }

        has() { python -c "import importlib.util; exit(not importlib.util.find_spec('$1'))"; }

        # A project that brings torch and has no use for TorchRec is left as it is.
        complete_the_stack() {
          if has torch && ! { has torchrec || has fbgemm_gpu || [ -n "$uses_torchrec" ]; }; then return; fi
          if [ -n "$on_cpu" ] && ! has torch; then
            # PyPI's build, which the doctor would take, brings gigabytes of CUDA.
            python -m pip install 'torch==2.13.*' --index-url https://download.pytorch.org/whl/cpu || true
          fi
          # TorchRec brings FBGEMM's CUDA build, which the doctor replaces only if it is told to.
          UV_NO_SYNC=1 python -m pytest_recbench doctor --fix ${on_cpu:+--build cpu}
        }

        packages() {
          python -m pip freeze --exclude-editable --exclude pytest-recbench
          # pip clones an editable requirement from git to here.
          for clone in "$VIRTUAL_ENV"/src/*/.git; do
            if [ -e "$clone" ]; then git --git-dir "$clone" rev-parse HEAD; fi
          done
        }

        runners_path=$PATH
        enter_new_environment "$WORK/head"
        printf '%s\n' "$WORK/uv/bin" "$WORK/head/bin" >> "$GITHUB_PATH"
        install_project
        python -m pytest_recbench --version || python -m pip install "${PLUGIN:-$GITHUB_ACTION_PATH}"
        fixtures='^(shard|sharded_model|batches|train_step|infer_step) -- .*pytest_recbench'
        if git grep -qE '^\s*(import|from) (torchrec|fbgemm_gpu)\b' -- '*.py' ||
          grep -E "$fixtures" > /dev/null < <(python -m pytest --fixtures-per-test "${words[@]}"); then
          uses_torchrec=true
        fi
        complete_the_stack

        # If the dependencies may differ, the base gets an environment of its own.
        if git diff --quiet "$BASE" HEAD -- '*requirements*' '*constraints*.txt' '*pyproject.toml' \
          '*setup.py' '*setup.cfg' '*.lock' '*pylock*.toml' '*Pipfile'; then exit; fi
        packages > "$WORK/head.txt"
        python -c 'import importlib.metadata as m; print(*m.requires("pytest-recbench"), sep="\n")' > "$WORK/plugin.txt"
        mkdir "$WORK/plugin"
        ln -s "$(python -c 'import pytest_recbench as p; print(*p.__path__)')" "$WORK/plugin"
        cp -R . "$WORK/checkout"
        set +e
        (
          set -e
          PATH=$runners_path
          cd "$WORK/checkout"
          git checkout --quiet --force --recurse-submodules "$BASE"
          enter_new_environment "$WORK/base"
          install_project
          python -m pip install --quiet -r "$WORK/plugin.txt"
          PYTHONPATH="$WORK/plugin" complete_the_stack
          if ! packages | diff - "$WORK/head.txt"; then
            printf '#!/bin/bash\nVIRTUAL_ENV=%q UV_PROJECT_ENVIRONMENT=%q exec %q "$@"\n' \
              "$WORK/base" "$WORK/base" "$WORK/base/bin/python" > "$WORK/base-python"
            chmod +x "$WORK/base-python"
          fi
        )
        status=$?
        if [ "$status" != 0 ] && ! grep -qxF 'Recbench-Allow: *' < <(git log --format=%B "$BASE..HEAD"); then
          echo "::error::The base's dependencies could not be installed. If this change fixes that, commit the trailer 'Recbench-Allow: *'."
          exit 1
        fi

    - name: Pair with the merge base
      shell: bash
      env:
        BASE: ${{ steps.start.outputs.base }}
        WORK: ${{ steps.start.outputs.work }}
        OUT: ${{ steps.start.outputs.out }}
      run: |
        export VIRTUAL_ENV="$WORK/head" UV_PROJECT_ENVIRONMENT="$WORK/head" UV_NO_SYNC=1
        mapfile -d '' words < "$WORK/args"
        # Git keeps no folder whose last benchmark was removed, and pytest refuses a missing one.
        for word in "${words[@]}"; do
          if [ ! -e "$word" ] && [ "$(git cat-file -t "$BASE:./$word" 2>/dev/null)" = tree ]; then
            mkdir -p -- "$word"
          fi
        done
        if [ -e "$WORK/base-python" ]; then
          words=("--recbench-against-python=$WORK/base-python" "${words[@]}")
        fi
        python -m pytest --recbench-strict --recbench-against="$BASE" \
          --recbench-json="$OUT/results.json" --recbench-html="$OUT/report.html" \
          --recbench-markdown="$OUT/summary.md" "${words[@]}"

    - name: Write the summary and the comment
      if: ${{ !cancelled() }}
      shell: bash
      env:
        NAME: ${{ inputs.name }}
        OUT: ${{ steps.start.outputs.out }}
        WORK: ${{ steps.start.outputs.work }}
        COMMENT: ${{ inputs.comment }}
        PLUGIN: ${{ inputs.plugin }}
        PULL_REQUEST: ${{ github.event.pull_request.number }}
        GITHUB_TOKEN: ${{ github.token }}
      run: |
        summary="$OUT/summary.md"
        [ -f "$summary" ] || exit 0
        cat "$summary" >> "$GITHUB_STEP_SUMMARY"
        results="$OUT/results.json"
        if [ -f "$results" ]; then
          python -m pytest_recbench report "$results" --annotations || echo "::warning::No lines were marked."
        fi
        if [ "$COMMENT" = true ] && [ -n "$PULL_REQUEST" ]; then
          # If the project failed to install, that is to be said too.
          if ! python -m pytest_recbench --version; then
            python -m pip install --target "$WORK/comment" "${PLUGIN:-$GITHUB_ACTION_PATH}" || true
            export PYTHONPATH="$WORK/comment"
          fi
          # A fork's token may not comment, and that is no reason to fail its change.
          python -m pytest_recbench comment "$summary" --pull-request="$PULL_REQUEST" --name="$NAME" ||
            echo "::warning::The comment was not written. The job's summary has the same text."
        fi

    - if: ${{ !cancelled() && steps.start.outputs.out }}
      uses: actions/upload-artifact@v6
      with:
        name: ${{ steps.start.outputs.artifact }}
        path: ${{ steps.start.outputs.out }}
        if-no-files-found: ignore
        overwrite: true
