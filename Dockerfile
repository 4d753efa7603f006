ARG RUST_IMAGE=rust:1.95-bookworm

# `--target prebuilt` packs a static binary named `serviceroute` from the build context. It comes
# first because the classic builder runs every stage above the one that it is asked for.
FROM scratch AS prebuilt
# It thus runs this stage in a build from source too, where a COPY that matched nothing would fail.
# The second pattern then matches a folder that .dockerignore has emptied.
COPY servicerout[e] crd[s] /usr/local/bin/
ENV PATH=/usr/local/bin
ENTRYPOINT ["/usr/local/bin/serviceroute"]

FROM ${RUST_IMAGE} AS build
WORKDIR /src
COPY . .
# Naming the target keeps the flag away from proc macros, which cannot be linked statically.
RUN target="$(rustc -vV | sed -n 's/^host: //p')" \
    && RUSTFLAGS="-C target-feature=+crt-static" \
        cargo build --release --locked --bin serviceroute --target "$target" \
    && cp "target/$target/release/serviceroute" /serviceroute

FROM scratch
COPY --from=build /serviceroute /usr/local/bin/serviceroute
ENV PATH=/usr/local/bin
ENTRYPOINT ["/usr/local/bin/serviceroute"]
