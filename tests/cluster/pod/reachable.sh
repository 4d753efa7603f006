#!/bin/bash
# Prints those of the ADDRESS/PORT arguments that accept a TCP connection, in order.
for target; do
    timeout 3 bash -c ": <>/dev/tcp/$target" && echo "$target" &
done 2>/dev/null | sort
