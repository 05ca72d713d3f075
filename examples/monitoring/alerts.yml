# Prometheus alerts for ddlake. List this file under `rule_files`. Tests: promtool test rules tests/alerts.yml
# A job is one table and app_id. Series from the processes of a cluster are joined on those two labels.
groups:
  - name: ddlake
    rules:
      - alert: DdlakeFrontierStalled
        expr: ddlake_stalled_seconds > 300
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Nothing becomes durable in {{ $labels.table }} ({{ $labels.app_id }})"
          description: >-
            Work has waited {{ $value | humanizeDuration }} with no commit. Read the log for store errors, and check
            that every process of the cluster is up. A restart goes on from the last commit.

      - alert: DdlakeInputFrontierStuck
        expr: |
          changes(ddlake_input_frontier[5m]) == 0
            and on (table, app_id) rate(ddlake_updates_in_total[5m]) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Rows arrive for {{ $labels.table }} ({{ $labels.app_id }}), but no epoch closes"
          description: >-
            Rows of an open epoch cannot be committed. Advance and flush every input on every worker, idle ones too.
            If epochs are meant to last over half an hour, lengthen this rule's `for`.

      # Lag up to the trigger period is intended, so only the excess counts. A slope of 0.05 is 3 s a minute.
      - alert: DdlakeLagGrowing
        expr: |
          ddlake_lag_seconds - ddlake_trigger_seconds > 60
            and deriv(ddlake_lag_seconds[10m]) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.table }} ({{ $labels.app_id }}) is falling behind its input"
          description: >-
            The lag is {{ $value | humanizeDuration }} beyond the trigger period, and rising. Find the slow stage in
            ddlake_stage_duration_seconds and run `ddlake advise TABLE`. If the stage is apply or write, add workers.

      # A lag that is high and level, as after a restart with too few workers, does not fire the rule above.
      - alert: DdlakeInputBehind
        expr: ddlake_input_lag_seconds - on (table, app_id, instance) group_left ddlake_trigger_seconds > 600
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.table }} ({{ $labels.app_id }}) is far behind {{ $labels.input }}"
          description: >-
            The oldest input that is not in the table has waited {{ $value | humanizeDuration }} beyond the trigger
            period. ddlake_input_backlog says how much is left, and whether that is falling.

      # The second half catches what a run rejected before its first scrape.
      - alert: DdlakeInputRejected
        expr: |
          sum by (table, app_id) (
            increase(ddlake_rejected_records_total[1h]) + increase(ddlake_rejected_files_total[1h]) > 0
              or (ddlake_rejected_records_total + ddlake_rejected_files_total > 0 unless ddlake_running offset 1h)
          )
        labels: {severity: warning}
        annotations:
          summary: "Some input of {{ $labels.table }} ({{ $labels.app_id }}) was rejected"
          description: >-
            The table lacks those rows. The rejects file has each record or file with its cause. A file that was set
            aside is loaded once it is mended.

      # One burst leaves the window before `for` is over.
      - alert: DdlakeCommitsFailing
        expr: |
          sum by (table, app_id) (
            increase(ddlake_commit_retries_total[5m]) or increase(ddlake_store_retries_total[5m])
          ) >= 3
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests to the store of {{ $labels.table }} ({{ $labels.app_id }}) keep being retried"
          description: >-
            Read the log for the store's replies, and check its throttling and the network. A longer `trigger` makes
            fewer requests.

      # The second half holds while the sink is down, and catches a run that failed before its first scrape.
      - alert: DdlakeCommitsFailing
        expr: |
          increase(ddlake_failures_total[15m]) > 0
            or (ddlake_failures_total > 0 and ddlake_running == 0)
        labels: {severity: critical}
        annotations:
          summary: "A run on {{ $labels.table }} ({{ $labels.app_id }}) failed"
          description: >-
            The log line "the run failed" has the error. Remove its cause and restart. `ddlake verify TABLE` checks
            the table for damage.

      - alert: DdlakeTooManySmallFiles
        expr: ddlake_small_files > 1000
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.table }} has {{ $value }} small files"
          description: >-
            Run `ddlake optimize TABLE`, which is safe beside the sink, and `ddlake advise TABLE` for the cause. Check
            that `auto_compact` is on and that ddlake_compaction_failures_total is not rising.

      # A run that comes back, on any instance, clears this. So does a quarter of an hour.
      - alert: DdlakeRunVanished
        expr: |
          last_over_time(ddlake_running[15m]) == 1
            unless on (table, app_id) ddlake_running
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The run on {{ $labels.table }} ({{ $labels.app_id }}) is gone"
          description: >-
            Its process has exited or cannot be scraped. Read the end of its log, and restart it. A finite load that
            ends also fires this alert: silence it for such tables.
