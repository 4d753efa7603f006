# Lists the recipes.
default:
    @just --list

# Runs every test. Those that need root or Docker are ignored without them.
test:
    cargo test --workspace

# Shows two tenants' first DNS answers, and a conflict.
demo:
    cargo run --example demo

# Installs what the tests use and runs every check, as root.
ci:
    .ci/run

# Runs the benchmarks as root: `just bench --quick`, or name groups.
bench *arguments:
    cargo bench --bench targets -- {{ arguments }}

# Runs the property tests and the fuzzers over more seeds.
properties seeds="0..2000":
    SEEDS={{ seeds }} cargo test --lib --test cli
    SEEDS={{ seeds }} cargo test --test e2e fuzz

# Mixes churn with faults, as root.
soak seed="1" minutes="30":
    cargo test --test soak -- --seed {{ seed }} --minutes {{ minutes }}

# Regenerates crds/ from the Rust types.
crds:
    cargo run --quiet -- crds > crds/owned.yaml
    cargo run --quiet -- crds --platform > crds/platform/platform.yaml

# Regenerates the kustomize folders' manifests from the chart. Needs helm.
manifests:
    config/generate.sh

# Regenerates docs/flags.md from the commands.
flags:
    UPDATE_FLAGS=1 cargo test --lib the_page_of_flags

# Regenerates layout.h and rebuilds the eBPF object. Needs clang, clang-format, llvm and libbpf's headers.
bpf:
    UPDATE_LAYOUT=1 cargo test --lib the_c_layout
    find bpf -name '*.[ch]' ! -name layout.h -exec clang-format -i {} +
    bpf/build.sh

# Builds the container image.
image:
    docker build --tag serviceroute:0.3.0 .
