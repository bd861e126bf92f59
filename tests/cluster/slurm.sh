#!/usr/bin/env bash
# A real SLURM of one node that claims 8 CPUs, in a network namespace with only loopback. Needs root.
#
#   D=$(slurm.sh up)           or, with a node on each of two hosts: slurm.sh up $(hosts.sh up)
#   $D/run sbatch --wait job.sh
#   slurm.sh down $D
set -euo pipefail

up() {
    rig=$(mktemp -d /tmp/mpirpc-slurm.XXXXXX)
    local name=${rig##*/} hosts=${1:-} host address=127.0.0.1 nodes
    host=$(hostname -s)
    nodes="$host NodeAddr=127.0.0.1 CPUs=8"
    if [ -n "$hosts" ]; then
        host=h1 address=10.77.0.1 nodes="h[1-2] NodeAddr=10.77.0.[1-2] CPUs=4"
    fi
    trap 'tail "$rig"/*.log >&2; down "$rig"' EXIT
    chmod 755 "$rig"
    mkdir "$rig/state" "$rig"/{spool,tmp}-{"$host",h2}
    (umask 077 && head -c 128 /dev/urandom >"$rig/munge.key")

    # A requeued job cannot start again until its old credential has expired.
    cat >"$rig/slurm.conf" <<CONF
ClusterName=test
SlurmctldHost=$host($address)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket=$rig/munge.sock,cred_expire=5
StateSaveLocation=$rig/state
SlurmdSpoolDir=$rig/spool-%n
TmpFS=$rig/tmp-%n
SlurmctldPidFile=$rig/slurmctld.pid
SlurmdPidFile=$rig/slurmd-%n.pid
SlurmctldLogFile=$rig/slurmctld.log
SlurmdLogFile=$rig/slurmd-%n.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
MpiDefault=none
ReturnToService=2
KillWait=5
NodeName=$nodes RealMemory=8000
PartitionName=main Nodes=ALL Default=YES MaxTime=INFINITE State=UP
CONF
    # No part of this SLURM uses cgroups, but slurmd fails if it looks for them where none is mounted.
    [ -z "$hosts" ] || echo CgroupPlugin=cgroup/v1 >"$rig/cgroup.conf"
    local enter="$hosts/on 1"
    if [ -z "$hosts" ]; then
        enter="env OMPI_MCA_oob_tcp_if_include=lo nsenter --net=/run/netns/$name"
        ip netns add "$name"
        ip -n "$name" link set lo up
        ip -n "$name" addr add 127.0.0.2/8 dev lo # getaddrinfo ignores a lone 127.0.0.1
    fi
    cat >"$rig/run" <<SCRIPT
#!/bin/sh
export SLURM_CONF=$rig/slurm.conf
exec $enter "\$@"
SCRIPT
    chmod +x "$rig/run"

    {
        "$rig/run" munged --force --key-file="$rig/munge.key" --socket="$rig/munge.sock" \
            --pid-file="$rig/munged.pid" --log-file="$rig/munged.log" --seed-file="$rig/munged.seed"
        "$rig/run" slurmctld
        # A killed MPICH job leaves shared memory behind, which breaks a later job of the same id.
        "$rig/run" unshare --mount sh -ec 'mount -t tmpfs shm /dev/shm; exec slurmd'
        [ -z "$hosts" ] || SLURM_CONF=$rig/slurm.conf "$hosts/on" 2 slurmd
    } </dev/null >"$rig/start.log" 2>&1
    for _ in $(seq 150); do
        if [ "$(timeout 3 "$rig/run" sinfo -h -o %t 2>/dev/null)" = idle ]; then
            trap - EXIT
            echo "$rig"
            return
        fi
        sleep 0.2
    done
    return 1
}

down() {
    [ -f "$1/slurm.conf" ]
    timeout 5 "$1/run" scancel --partition=main 2>/dev/null || true
    for _ in $(seq 50); do
        [ -n "$(timeout 2 "$1/run" squeue -h 2>/dev/null)" ] || break
        sleep 0.2
    done
    # Only our own daemons, and what our jobs left behind, are in this namespace. On two hosts,
    # `hosts.sh down` ends them.
    for pid in $(ip netns pids "${1##*/}" 2>/dev/null); do
        kill -9 "$pid" 2>/dev/null || true
    done
    ip netns del "${1##*/}" 2>/dev/null || true
    rm -rf "$1"
}

case ${1:-} in
up) up "${2:-}" ;;
down) down "${2:?give the folder that up printed}" ;;
*) echo "usage: $0 up [HOSTS] | down FOLDER" >&2 && exit 2 ;;
esac
