# promtool test rules tests/alerts.yml
# Each case has a sample a minute. Its tables are named for what they show, and the query lists all that fire.
rule_files: [../examples/monitoring/alerts.yml]
evaluation_interval: 1m
tests:
  - name: stalled
    interval: 1m
    input_series:
      - {series: 'ddlake_stalled_seconds{table="stalled",app_id="a"}', values: 0+60x10}
      - {series: 'ddlake_stalled_seconds{table="at the limit",app_id="a"}', values: 300+0x10}
      - {series: 'ddlake_stalled_seconds{table="brief",app_id="a"}', values: 0+0x6 310 0}
    alert_rule_test:
      - {alertname: DdlakeFrontierStalled, eval_time: 6m, exp_alerts: []}
      - alertname: DdlakeFrontierStalled
        eval_time: 7m
        exp_alerts:
          - exp_labels: {table: stalled, app_id: a, severity: critical}
            exp_annotations:
              summary: Nothing becomes durable in stalled (a)
              description: >-
                Work has waited 7m 0s with no commit. Read the log for store errors, and check that every process of
                the cluster is up. A restart goes on from the last commit.

  - name: input frontier
    interval: 1m
    input_series:
      - {series: 'ddlake_input_frontier{table="stuck",app_id="a",instance="0"}', values: 7+0x40}
      - {series: 'ddlake_updates_in_total{table="stuck",app_id="a",instance="0",worker="0"}', values: 0+0x40}
      - {series: 'ddlake_updates_in_total{table="stuck",app_id="a",instance="1",worker="1"}', values: 0+9x40}
      - {series: 'ddlake_input_frontier{table="idle",app_id="a"}', values: 7+0x40}
      - {series: 'ddlake_updates_in_total{table="idle",app_id="a",worker="0"}', values: 9+0x40}
      - {series: 'ddlake_input_frontier{table="long epochs",app_id="a"}', values: 7+0x25 8+0x14}
      - {series: 'ddlake_updates_in_total{table="long epochs",app_id="a",worker="0"}', values: 0+9x40}
    promql_expr_test:
      - {expr: &firing 'count by (alertname, severity, table) (ALERTS{alertstate="firing"})', eval_time: 30m}
      - expr: *firing
        eval_time: 40m
        exp_samples: [{labels: '{alertname="DdlakeInputFrontierStuck",severity="warning",table="stuck"}', value: 1}]

  - name: lag
    interval: 1m
    input_series:
      - {series: 'ddlake_lag_seconds{table="growing",app_id="a"}', values: 0+10x65}
      - {series: 'ddlake_trigger_seconds{table="growing",app_id="a"}', values: 0+0x65}
      - {series: 'ddlake_lag_seconds{table="level",app_id="a"}', values: 600+0x65}
      - {series: 'ddlake_trigger_seconds{table="level",app_id="a"}', values: 0+0x65}
      - {series: 'ddlake_lag_seconds{table="catching up",app_id="a"}', values: 900-10x65}
      - {series: 'ddlake_trigger_seconds{table="catching up",app_id="a"}', values: 0+0x65}
      # An hour's trigger, and a commit that takes three minutes.
      - {series: 'ddlake_lag_seconds{table="sawtooth",app_id="a"}', values: 0+60x63 240+60x1}
      - {series: 'ddlake_trigger_seconds{table="sawtooth",app_id="a"}', values: 3600+0x65}
    promql_expr_test:
      - {expr: *firing, eval_time: 16m}
      - expr: *firing
        eval_time: 63m
        exp_samples: [{labels: '{alertname="DdlakeLagGrowing",severity="warning",table="growing"}', value: 1}]

  - name: inputs
    interval: 1m
    input_series:
      - {series: 'ddlake_input_lag_seconds{table="behind",app_id="a",input="one"}', values: 900+0x20}
      - {series: 'ddlake_input_lag_seconds{table="behind",app_id="a",input="two"}', values: 1+0x20}
      - {series: 'ddlake_trigger_seconds{table="behind",app_id="a"}', values: 0+0x20}
      - {series: 'ddlake_input_lag_seconds{table="hourly",app_id="a",input="one"}', values: 900+60x20}
      - {series: 'ddlake_trigger_seconds{table="hourly",app_id="a"}', values: 3600+0x20}
      - {series: 'ddlake_input_lag_seconds{table="caught up",app_id="a",input="one"}', values: 9000-1000x9 0+0x10}
      - {series: 'ddlake_trigger_seconds{table="caught up",app_id="a"}', values: 0+0x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 9m}
      - expr: *firing
        eval_time: 15m
        exp_samples: [{labels: '{alertname="DdlakeInputBehind",severity="warning",table="behind"}', value: 1}]

  - name: rejects
    interval: 1m
    input_series:
      - {series: 'ddlake_rejected_records_total{table="records",app_id="a"}', values: 0+0x80 3+0x9}
      - {series: 'ddlake_rejected_files_total{table="records",app_id="a"}', values: 0+0x90}
      - {series: 'ddlake_running{table="records",app_id="a"}', values: 1+0x90}
      - {series: 'ddlake_rejected_records_total{table="at the start",app_id="a"}', values: _x80 0+0x10}
      - {series: 'ddlake_rejected_files_total{table="at the start",app_id="a"}', values: _x80 1+0x10}
      - {series: 'ddlake_running{table="at the start",app_id="a"}', values: _x80 1+0x10}
      - {series: 'ddlake_rejected_records_total{table="long ago",app_id="a"}', values: 7+0x90}
      - {series: 'ddlake_rejected_files_total{table="long ago",app_id="a"}', values: 1+0x90}
      - {series: 'ddlake_running{table="long ago",app_id="a"}', values: 1+0x90}
    promql_expr_test:
      - expr: *firing
        eval_time: 90m
        exp_samples:
          - {labels: '{alertname="DdlakeInputRejected",severity="warning",table="records"}', value: 1}
          - {labels: '{alertname="DdlakeInputRejected",severity="warning",table="at the start"}', value: 1}

  - name: retries
    interval: 1m
    input_series:
      - {series: 'ddlake_commit_retries_total{table="commits",app_id="a"}', values: 0+1x20}
      - {series: 'ddlake_store_retries_total{table="commits",app_id="a",worker="0"}', values: 0+0x20}
      - {series: 'ddlake_commit_retries_total{table="store",app_id="a"}', values: 0+0x20}
      - {series: 'ddlake_store_retries_total{table="store",app_id="a",worker="1"}', values: 0+1x20}
      - {series: 'ddlake_store_retries_total{table="burst",app_id="a",worker="0"}', values: 0+0x17 500+0x2}
      - {series: 'ddlake_store_retries_total{table="rare",app_id="a",worker="0"}', values: 0+0.4x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="DdlakeCommitsFailing",severity="warning",table="commits"}', value: 1}
          - {labels: '{alertname="DdlakeCommitsFailing",severity="warning",table="store"}', value: 1}

  - name: failed runs
    interval: 1m
    input_series:
      - {series: 'ddlake_failures_total{table="restarted",app_id="a"}', values: 0+0x17 1+0x2}
      - {series: 'ddlake_running{table="restarted",app_id="a"}', values: 1+0x20}
      - {series: 'ddlake_failures_total{table="never started",app_id="a"}', values: 1+0x20}
      - {series: 'ddlake_running{table="never started",app_id="a"}', values: 0+0x20}
      - {series: 'ddlake_failures_total{table="recovered",app_id="a"}', values: 0 1+0x19}
      - {series: 'ddlake_running{table="recovered",app_id="a"}', values: 1+0x20}
      - {series: 'ddlake_failures_total{table="finished",app_id="a"}', values: 0+0x20}
      - {series: 'ddlake_running{table="finished",app_id="a"}', values: 1 0+0x19}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="DdlakeCommitsFailing",severity="critical",table="restarted"}', value: 1}
          - {labels: '{alertname="DdlakeCommitsFailing",severity="critical",table="never started"}', value: 1}

  - name: small files
    interval: 1m
    input_series:
      - {series: 'ddlake_small_files{table="many",app_id="a"}', values: 1001+0x30}
      - {series: 'ddlake_small_files{table="at the limit",app_id="a"}', values: 1000+0x30}
      - {series: 'ddlake_small_files{table="compacted",app_id="a"}', values: 2000+0x20 10 2000+0x8}
    promql_expr_test:
      - {expr: *firing, eval_time: 29m}
      - expr: *firing
        eval_time: 30m
        exp_samples: [{labels: '{alertname="DdlakeTooManySmallFiles",severity="warning",table="many"}', value: 1}]

  - name: vanished
    interval: 1m
    input_series:
      - {series: 'ddlake_running{table="gone",app_id="a"}', values: 1+0x4 stale}
      - {series: 'ddlake_running{table="seen to finish",app_id="a"}', values: 1+0x3 0 stale}
      - {series: 'ddlake_running{table="missed a scrape",app_id="a"}', values: 1+0x6 stale 1+0x20}
      - {series: 'ddlake_running{table="moved",app_id="a",instance="0"}', values: 1+0x4 stale}
      - {series: 'ddlake_running{table="moved",app_id="a",instance="1"}', values: _x6 1+0x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 7m
        exp_samples: [{labels: '{alertname="DdlakeRunVanished",severity="warning",table="gone"}', value: 1}]
      - {expr: *firing, eval_time: 20m}
