#!/bin/bash
# Runs a command as root on one of the kernels that .ci/install-kernels unpacks, under QEMU.
#
# The guest sees this machine's files read-only, and caches them. What it writes to /tmp and /run stays in its memory.
# Called from a network namespace without a default route, it reaches that namespace's 10.250.0.0/24, where the lab's
# API server listens. Called from any other, it has no network device.
set -euo pipefail

# As with env and timeout, 125 tells a failure here from one of the command.
fail() {
    echo "boot.sh: $1" >&2
    exit 125
}

[[ $# -ge 2 && $1 =~ ^6\.(1|12)$ ]] || fail "usage: boot.sh 6.1|6.12 COMMAND..."
series=$1
shift
kernel=${XDG_CACHE_HOME:-$HOME/.cache}/serviceroute-lab/kernels/$series
[[ -e $kernel/vmlinuz ]] || fail "Linux $series is not unpacked: run .ci/install"

network=()
default_routes=$(ip -4 route show table all default && ip -6 route show table all default) || fail "cannot list routes"
[[ $default_routes ]] || network=(-netdev 'user,id=lab,ipv6=off' -device 'virtio-net-pci,netdev=lab,romfile=')

variables=()
for name in $(compgen -e); do
    case $name in LAB_* | RUST_* | SEEDS | CI | PATH | HOME | XDG_CACHE_HOME) variables+=("$name=${!name}") ;; esac
done

# The files are held open and removed at once, so that not even SIGKILL leaves them behind.
scratch=$(mktemp --directory)
exec {initramfs}>"$scratch/initramfs" {console}>"$scratch/console" {status}>"$scratch/status"
cp "$(dirname "$0")/init" "$scratch"
printf '%s\0' --ignore-environment --chdir="$(pwd -P)" "${variables[@]}" "$@" >"$scratch/arguments"
# The kernel unpacks one archive after another.
(cat "$kernel/initramfs" && cd "$scratch" && printf '%s\n' init arguments | busybox cpio -o -H newc) \
    1>&"$initramfs" 2>/dev/null
rm -r "$scratch"

# QEMU opens its outputs by path, which works for a pipe whatever this script's own outputs are.
exec {stdout}> >(cat)
readers=($!)
exec {stderr}> >(cat >&2)
readers+=($!)
ports=()
for port in stdout stderr status; do
    ports+=(-chardev "file,id=$port,path=/dev/fd/${!port}" -device "virtserialport,chardev=$port,name=$port")
done

# Without RDRAND the guest would wait for entropy. Beside other tests, it would starve without a higher priority.
setpriv --pdeathsig KILL nice -n -7 qemu-system-x86_64 -accel tcg -cpu qemu64,+rdrand -smp 2 -m 4G \
    -nodefaults -no-user-config -display none -no-reboot -serial "file:/dev/fd/$console" \
    -kernel "$kernel/vmlinuz" -initrd "/dev/fd/$initramfs" \
    -append 'console=ttyS0 quiet panic=-1 oops=panic no_timer_check cryptomgr.notests' \
    -virtfs local,path=/,mount_tag=machine,security_model=none,readonly=on,multidevs=remap \
    -device virtio-serial-pci "${ports[@]}" "${network[@]}" </dev/null || true
exec {stdout}>&- {stderr}>&-
wait "${readers[@]}" || true

read -r code <"/dev/fd/$status" || fail "Linux $series ended before the command did: $(tail -n 60 "/dev/fd/$console")"
exit "$code"
