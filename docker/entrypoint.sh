#!/usr/bin/env bash
# Starts one Spark role from the pyspark package on the PATH, or else runs the given command.
#   master [flags] | worker MASTER_URL [flags] | connect [flags] | submit [flags] JOB.py [args]
#   driver, executor: as Spark on Kubernetes starts its pods
#   decommission: has the executor hand over its data, and waits until it has left
set -euo pipefail

SPARK_HOME=${SPARK_HOME:-$(find_spark_home.py)}
PYSPARK_PYTHON=${PYSPARK_PYTHON:-$(command -v python3)}
export SPARK_HOME PYSPARK_PYTHON

# A platform may choose a user id that has no name, and Hadoop cannot log in without one.
if ! getent passwd "$(id -u)" >/dev/null; then
    NSS_WRAPPER_PASSWD=$(mktemp)
    NSS_WRAPPER_GROUP=$(mktemp)
    echo "spark:x:$(id -u):$(id -g)::$PWD:/bin/false" >"$NSS_WRAPPER_PASSWD"
    echo "spark:x:$(id -g):" >"$NSS_WRAPPER_GROUP"
    export NSS_WRAPPER_PASSWD NSS_WRAPPER_GROUP
    export LD_PRELOAD=libnss_wrapper.so${LD_PRELOAD:+:$LD_PRELOAD}
fi

executor_pid_file=${TMPDIR:-/tmp}/spark-executor-${SPARK_EXECUTOR_ID:-}.pid

role=$1
shift
case $role in
master)
    exec "$SPARK_HOME/bin/spark-class" org.apache.spark.deploy.master.Master "$@"
    ;;
worker)
    exec "$SPARK_HOME/bin/spark-class" org.apache.spark.deploy.worker.Worker \
        --work-dir "${SPARK_WORKER_DIR:-$(mktemp -d)}" "${@:2}" "$1"
    ;;
connect)
    exec "$SPARK_HOME/bin/spark-submit" \
        --class org.apache.spark.sql.connect.service.SparkConnectServer "$@"
    ;;
submit)
    exec "$SPARK_HOME/bin/spark-submit" "$@"
    ;;
driver)
    exec "$SPARK_HOME/bin/spark-submit" --deploy-mode client \
        --conf "spark.driver.bindAddress=$SPARK_DRIVER_BIND_ADDRESS" "$@"
    ;;
executor)
    # Spark numbers the executor's JVM options SPARK_JAVA_OPT_0, SPARK_JAVA_OPT_1 and so on.
    options=()
    for name in $(compgen -v SPARK_JAVA_OPT_ | sort -V); do
        options+=("${!name}")
    done
    # Spark mounts the cluster's core-site.xml in HADOOP_CONF_DIR.
    classpath=${SPARK_CONF_DIR:-$SPARK_HOME/conf}
    for entry in "${HADOOP_CONF_DIR:-}" "${SPARK_CLASSPATH:-}" "$SPARK_HOME/jars/*" \
        "${SPARK_EXTRA_CLASSPATH:-}" "${SPARK_DIST_CLASSPATH:-}" "$PWD"; do
        classpath+=${entry:+:$entry}
    done
    echo $$ >"$executor_pid_file"
    exec java "${options[@]}" "-Xmx$SPARK_EXECUTOR_MEMORY" -cp "$classpath" \
        org.apache.spark.scheduler.cluster.k8s.KubernetesExecutorBackend \
        --driver-url "$SPARK_DRIVER_URL" --app-id "$SPARK_APPLICATION_ID" \
        --executor-id "$SPARK_EXECUTOR_ID" --cores "$SPARK_EXECUTOR_CORES" \
        --hostname "$SPARK_EXECUTOR_POD_IP" --podName "$SPARK_EXECUTOR_POD_NAME" \
        --resourceProfileId "$SPARK_RESOURCE_PROFILE_ID"
    ;;
decommission)
    pid=$(<"$executor_pid_file")
    kill -s PWR "$pid"
    tail --pid="$pid" --follow /dev/null
    ;;
*)
    exec "$role" "$@"
    ;;
esac
