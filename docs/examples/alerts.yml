# Prometheus alert rules for a job that runs under `ckptbench record -o FILE.prom`.
# Set the two hours to about twice the time between your job's saves.
groups:
  - name: checkpoints
    rules:
      - alert: NoDurableCheckpoint
        expr: >
          time() - ckptbench_checkpoint_last_durable_timestamp_seconds > 2 * 3600
          and time() - ckptbench_last_run_timestamp_seconds > 2 * 3600
          and ckptbench_running == 1
        annotations:
          summary: The job has made no checkpoint durable for two hours.
      - alert: SavesDoNotFinish
        # A save that is in progress counts as unfinished too.
        expr: ckptbench_unfinished_saves > 0 and ckptbench_running == 1
        for: 30m
        annotations:
          summary: A save of the job has failed, or has run for 30 minutes.
      - alert: JobRestartsOften
        expr: ckptbench_restarts - min_over_time(ckptbench_restarts[6h]) >= 3
        annotations:
          summary: The job has restarted three times in six hours.
      - alert: JobFailed
        expr: ckptbench_success == 0 and ckptbench_running == 0
        for: 15m
        annotations:
          summary: The job has failed, and has not been started again.
