#!/usr/bin/env bash
# The GPU tests and benchmarks, on one GPU and without a network.
#
# Usage: benchmarks/gpu.sh [PART...]     (default: all parts, in this order)
#   tests     the GPU-marked tests, against the float32 oracle
#   passes    forward and backward against the dense bf16 baseline, and sampling
#   mdlm  loopmdm  mcdlm  bd3lm    `pretrain bench` at 170m
#   1b        `pretrain bench` of loopmdm at 1b
#
# Each part is ended after 9 minutes. Its output is kept in $OUT (default: runs/gpu).
# SIZE=tiny rehearses the script on a CPU. PYTHON names the interpreter.
set -euo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-$(command -v .venv/bin/python || echo python3)}
out=${OUT:-runs/gpu}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} HF_HUB_OFFLINE=1

if [[ ${SIZE:-} == tiny ]]; then
    small=(--size tiny --set model.vocab=512)
    large=("${small[@]}")
    seconds=1
    turns=1
elif [[ -n ${SIZE:-} ]]; then
    echo "SIZE can only be tiny" >&2
    exit 2
elif "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
    small=(--size 170m)
    large=(--size 1b)
    seconds=30
    turns=20
else
    echo "torch sees no GPU; SIZE=tiny rehearses this script on a CPU" >&2
    exit 2
fi

if ! "$python" -c 'import deepspeed, pretrain.training.tools.bench, pytest' >/dev/null; then
    echo "install the project and pytest for $python first; nothing is downloaded here" >&2
    exit 2
fi

limited() {
    local left=$((deadline - SECONDS))
    # To `timeout`, 0 means no limit.
    if ((left < 1)); then
        left=1
    fi
    timeout --kill-after=10 "$left" "$python" "$@"
}

bench() {
    limited -m pretrain bench "$@" --seconds "$seconds" --json
}

part() {
    case $1 in
    tests) limited -m pytest -q --noconftest -m gpu tests/gpu ;;
    passes)
        limited benchmarks/passes.py "${small[@]}" --set batch.size=16 --turns "$turns" --against dense &&
            limited benchmarks/sampling.py "${small[@]}" --set batch.size=4
        ;;
    mdlm | loopmdm | mcdlm | bd3lm) bench --recipe "$1" "${small[@]}" ;;
    1b) bench --recipe loopmdm "${large[@]}" ;;
    *)
        echo "unknown part: $1; see the top of $0" >&2
        return 2
        ;;
    esac
}

if (($# == 0)); then
    set -- tests passes mdlm loopmdm mcdlm bd3lm 1b
fi
mkdir -p "$out"
failed=()
for name in "$@"; do
    echo "== $name"
    deadline=$((SECONDS + 525))
    part "$name" | tee "$out/$name.txt" || failed+=("$name")
done
if ((${#failed[@]})); then
    echo "failed: ${failed[*]}" >&2
    exit 1
fi
