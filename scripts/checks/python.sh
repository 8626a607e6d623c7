#!/usr/bin/env bash
# Builds the wheel from the files in BIN_DIR, and installs it in a new virtual environment outside the
# checkout. There it runs the Python tests, the examples, and an MPI job through the wheel's command.
# usage: python.sh BIN_DIR [PYTEST_ARGUMENT...]   BIN_DIR is Cargo's debug or release folder.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/../common.sh"
use_build "${1:-}"
shift
[[ -x $tools/python/bin/maturin ]] || leave_out "the Python package, for want of scripts/setup.sh's Python"
# The wheel must find its own provider files.
unset FI_PROVIDER_PATH
export PYTHONDONTWRITEBYTECODE=1

# maturin would build the one package. Cargo then chooses other features for its dependencies, and PyO3
# sees other variables, so that all of it would be compiled again. This builds as scripts/test.sh does.
cat >"$scratch/cargo" <<'CARGO'
#!/usr/bin/env bash
[[ $1 == rustc ]] || exec cargo "$@"
unset "${!PYO3_@}" PYTHON_SYS_EXECUTABLE CARGO_ENCODED_RUSTFLAGS
PATH=$CALLER_PATH exec cargo build --quiet --locked --workspace --lib --bins --examples --features weft-python/carry \
    --profile "$PROFILE_NAME" --message-format json-render-diagnostics
CARGO
chmod +x "$scratch/cargo"
profile=dev
[[ $bin != */release ]] || profile=release
pip=("$tools/python/bin/pip" --quiet --disable-pip-version-check)
export CALLER_PATH=$PATH
PATH=$PATH:$tools/python/bin CARGO=$scratch/cargo PROFILE_NAME=$profile WEFT_PREBUILT=$bin \
    MATURIN_PEP517_ARGS="--profile $profile --auditwheel skip --compression-method stored" \
    "${pip[@]}" wheel --no-index --no-build-isolation --wheel-dir "$scratch" "$root"

cd "$scratch"
python3 -m venv --without-pip venv
python=$scratch/venv/bin/python
"${pip[@]}" --python "$python" install --no-index weft-*-abi3-*.whl

# expect NAME PATTERN COMMAND...
expect() {
    local name=$1 pattern=$2 output
    shift 2
    output=$(timeout --kill-after 5 120 "$@" </dev/null) || fail "$name"
    [[ $output =~ ^$pattern$ ]] || fail "$name printed: $output"
    echo "ok  $name"
}

# So far the environment has nothing but Weft.
expect "the first program" "b'hello'" "$python" "$root/python/examples/hello.py"
expect "ping-pong" "weft: 8 B in .*" "$python" "$root/python/examples/ping_pong.py" 8 3

timeout --kill-after 5 120 venv/bin/weft run --stats -- /usr/bin/mpirun.openmpi --oversubscribe --bind-to none -n 2 \
    "$tools/python/bin/python" -m mpi4py.bench ringtest --loop 100 >log 2>&1 </dev/null || fail "the MPI job: $(cat log)"
(($(grep -cE 'shm_operations=[0-9]{3,}' log) == 2)) || fail "Weft did not carry both ranks: $(cat log)"
echo "ok  an MPI job through the wheel's command"

# It borrows pytest and NumPy from the tools.
site() { "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }
site "$tools/python/bin/python" >"$(site "$python")/tools.pth"

cc -o client "$root/weft/examples/client.c" -lfabric
export WEFT_LIBFABRIC_CLIENT=$scratch/client WEFT_RUST_CLIENT=$bin/examples/sleeping_server
tests=$root/python/tests
pytest=(timeout --kill-after 5 300 "$python" -m pytest --quiet -p no:cacheprovider "$@")
"${pytest[@]}" "$tests"
for stand_in in cuda rocm; do
    WEFT_STAND_IN=$stand_in LD_LIBRARY_PATH=$("$bin/weft-stand-ins" "$stand_in") "${pytest[@]}" "$tests/on_stand_in.py"
done
