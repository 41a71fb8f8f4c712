#!/usr/bin/env bash
# own_disk.sh DISK SPARK_HOME HIDDEN... -- ROLE...
# Run in a new mount namespace. Starts a Spark role for which DISK is /tmp, Spark is in /tmp/spark,
# and the HIDDEN folders are empty.
set -euo pipefail

mkdir -p "$1/spark"
cp "$(dirname "$0")/../../docker/entrypoint.sh" "$1"
mount --bind "$2" "$1/spark"
mount --rbind "$1" /tmp
cd /tmp
shift 2
while [ "$1" != -- ]; do
    if [ -d "$1" ]; then mount -t tmpfs hidden "$1"; fi
    shift
done
SPARK_HOME=/tmp/spark TMPDIR=/tmp exec ./entrypoint.sh "${@:2}"
