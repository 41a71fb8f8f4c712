#!/usr/bin/env bash
# with-cluster.sh standalone|connect|connect-dynamic COMMAND...
# Starts, on loopback, a master with two workers, a Spark Connect server, or one that gets up to two
# executors on demand. Runs the command with the URL in SPARKNORM_TEST_MASTER, and stops it all.
set -euo pipefail

entrypoint=$(dirname "$0")/entrypoint.sh
scratch=$(mktemp -d)
export SPARK_LOCAL_IP=127.0.0.1 SPARK_WORKER_DIR=$scratch/work
started=()

stop() {
    kill "${started[@]}" 2>/dev/null || true
    wait
    rm -rf "$scratch"
}
trap stop EXIT

start() {
    "$entrypoint" "$@" >>"$scratch/log" 2>&1 &
    started+=($!)
}

await() {
    for _ in $(seq 120); do
        [ "$(grep -c "$2" "$scratch/log")" -ge "$1" ] && return
        sleep 1
    done
    cat "$scratch/log" >&2
    exit 1
}

touch "$scratch/log"
port=$(python3 -c 'import socket; s = socket.create_server(("127.0.0.1", 0)); print(s.getsockname()[1])')
case $1 in
standalone)
    url=spark://127.0.0.1:$port
    SPARK_MASTER_OPTS=-Dspark.master.rest.enabled=false \
        start master --host 127.0.0.1 --port "$port" --webui-port 0
    await 1 'New state: ALIVE'
    for _ in 1 2; do
        start worker "$url" --host 127.0.0.1 --cores 2 --memory 2g --webui-port 0
    done
    await 2 'Successfully registered with master'
    ;;
connect | connect-dynamic)
    executors=(--master 'local[4,2]')
    if [ "$1" = connect-dynamic ]; then
        executors=(--master 'local-cluster[2,1,1024]' --conf spark.executor.cores=1
            --conf spark.dynamicAllocation.enabled=true)
    fi
    url=sc://127.0.0.1:$port
    start connect "${executors[@]}" --driver-memory 2g \
        --conf spark.driver.host=127.0.0.1 --conf spark.ui.enabled=false \
        --conf spark.sql.warehouse.dir="$scratch/warehouse" \
        --conf spark.connect.grpc.binding.address=127.0.0.1 \
        --conf spark.connect.grpc.binding.port="$port"
    await 1 'Spark Connect server started'
    ;;
*)
    echo "usage: $0 standalone|connect|connect-dynamic COMMAND..." >&2
    exit 2
    ;;
esac

SPARKNORM_TEST_MASTER=$url "${@:2}"
