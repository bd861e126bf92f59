#!/usr/bin/env bash
# Two hosts on one machine, joined by TCP, with no shared memory and no route out. Needs root.
# Each is a set of namespaces; the bridge between them lives in a third network namespace.
#
#   D=$(hosts.sh up)
#   $D/on 1 mpiexec -launcher rsh -launcher-exec $D/rsh -iface eth0 -hosts 10.77.0.1,10.77.0.2 ...
#   $D/on 1 mpiexec --prtemca plm_ssh_agent $D/rsh --host 10.77.0.1:1,10.77.0.2:1 ...
#   $D/bytes          how many bytes the second host has received
#   $D/local          a folder that each host has its own of
#   hosts.sh down $D
set -euo pipefail

up() {
    rig=$(mktemp -d /tmp/mpirpc-hosts.XXXXXX)
    local name=${rig##*/}
    trap 'down "$rig"' EXIT
    printf '127.0.0.1 localhost\n10.77.0.1 h1\n10.77.0.2 h2\n' >"$rig/hosts"
    echo 'hosts: files' >"$rig/nsswitch.conf"
    mkdir "$rig/local" "$rig/local1" "$rig/local2"

    ip netns add "$name-switch"
    ip -n "$name-switch" link add br0 type bridge
    ip -n "$name-switch" link set br0 up
    for i in 1 2; do
        ip netns add "$name-$i"
        ip -n "$name-switch" link add "v$i" type veth peer name eth0 netns "$name-$i"
        ip -n "$name-switch" link set "v$i" master br0 up
        ip -n "$name-$i" link set eth0 addrgenmode none
        ip -n "$name-$i" addr add "10.77.0.$i/24" dev eth0
        ip -n "$name-$i" link set eth0 up
        ip -n "$name-$i" link set lo up
    done

    cat >"$rig/on" <<SCRIPT
#!/bin/sh
host=\$1
shift
exec ip netns exec $name-\$host unshare --uts --ipc --mount sh -ec '
    hostname h\$0
    mount --bind $rig/hosts /etc/hosts
    mount --bind $rig/nsswitch.conf /etc/nsswitch.conf
    mount --bind $rig/local\$0 $rig/local
    mount -t tmpfs shm /dev/shm
    exec "\$@"' "\$host" "\$@"
SCRIPT
    cat >"$rig/rsh" <<SCRIPT
#!/bin/bash
while [[ \$1 == -* ]]; do shift; done
exec $rig/on "\${1: -1}" sh -c "\${*:2}"
SCRIPT
    cat >"$rig/bytes" <<SCRIPT
#!/bin/sh
ip netns exec $name-2 cat /sys/class/net/eth0/statistics/rx_bytes
SCRIPT
    chmod +x "$rig"/{on,rsh,bytes}
    trap - EXIT
    echo "$rig"
}

down() {
    [ -f "$1/hosts" ]
    for part in 1 2 switch; do
        # Only what our own jobs left behind is in these namespaces.
        for pid in $(ip netns pids "${1##*/}-$part" 2>/dev/null); do
            kill -9 "$pid" 2>/dev/null || true
        done
        ip netns del "${1##*/}-$part" 2>/dev/null || true
    done
    rm -rf "$1"
}

case ${1:-} in
up) up ;;
down) down "${2:?give the folder that up printed}" ;;
*) echo "usage: $0 up | down FOLDER" >&2 && exit 2 ;;
esac
