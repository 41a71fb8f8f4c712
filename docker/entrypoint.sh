#!/usr/bin/env bash
# Starts one Spark role from the pyspark package on the PATH, or else runs the given command.
#   master [flags] | worker MASTER_URL [flags] | connect [flags] | submit [flags] JOB.py [args]
#   driver, executor: as Spark on Kubernetes starts its pods
set -euo pipefail

SPARK_HOME=${SPARK_HOME:-$(find_spark_home.py)}
PYSPARK_PYTHON=${PYSPARK_PYTHON:-$(command -v python3)}
export SPARK_HOME PYSPARK_PYTHON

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
    exec java "${options[@]}" "-Xmx$SPARK_EXECUTOR_MEMORY" \
        -cp "${SPARK_CONF_DIR:-$SPARK_HOME/conf}:$SPARK_HOME/jars/*:${SPARK_CLASSPATH:-}:$PWD" \
        org.apache.spark.scheduler.cluster.k8s.KubernetesExecutorBackend \
        --driver-url "$SPARK_DRIVER_URL" --app-id "$SPARK_APPLICATION_ID" \
        --executor-id "$SPARK_EXECUTOR_ID" --cores "$SPARK_EXECUTOR_CORES" \
        --hostname "$SPARK_EXECUTOR_POD_IP" --podName "$SPARK_EXECUTOR_POD_NAME" \
        --resourceProfileId "$SPARK_RESOURCE_PROFILE_ID"
    ;;
*)
    exec "$role" "$@"
    ;;
esac
