#!/bin/sh
# Rebuilds serviceroute.o. Needs clang, llvm-strip and libbpf's headers.
set -eu
cd "$(dirname "$0")"
export LC_ALL=C
sources=$(cat ./*.h main.c | sha256sum | cut -d ' ' -f 1)
clang -target bpfel -mcpu=v3 -O2 -g -Wall -Wextra -Werror -fno-strict-aliasing -fdebug-compilation-dir=. \
    -idirafter "/usr/include/$(uname -m)-linux-gnu" -DSOURCES_SHA256="\"$sources\"" \
    -c main.c -o serviceroute.o
llvm-strip --strip-debug serviceroute.o
