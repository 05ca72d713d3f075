# Ships ddlake's metrics and log to Azure Monitor. See docs/how-to/use-azure-monitor.md.
receivers:
  prometheus:
    config:
      scrape_configs:
        - job_name: ddlake
          scrape_interval: 30s
          static_configs:
            - targets: ["127.0.0.1:9464"]
  file_log:
    include:
      - ${env:DDLAKE_LOG_FILE:-/var/log/ddlake/ddlake.log}
    resource:
      service.name: ddlake
    operators:
      # A line that is not JSON, such as a panic, is shipped as it is.
      - type: json_parser
        if: 'body matches "^[{]"'
        timestamp:
          parse_from: attributes.timestamp
          layout_type: gotime
          layout: "2006-01-02T15:04:05.999999999Z07:00"
        severity:
          parse_from: attributes.level
      - type: move
        if: attributes.message != nil
        from: attributes.message
        to: body

processors:
  # When a process goes, its series end in markers with no value, which the exporter would send as zeros.
  filter/stale:
    error_mode: ignore
    metric_conditions:
      - datapoint.flags == FLAG_NO_RECORDED_VALUE
  # The exporter sends a counter as it stands. As increases, counters and histograms can be summed over time.
  # The first sample is dropped, or a restart of the Collector would count a whole run again.
  cumulative_to_delta:
    initial_value: drop
    max_staleness: 1h
  # An interval with no observation must not count towards a mean.
  filter/empty:
    error_mode: ignore
    metric_conditions:
      - metric.type == METRIC_DATA_TYPE_HISTOGRAM and datapoint.count == 0

exporters:
  azure_monitor:
    connection_string: ${env:APPLICATIONINSIGHTS_CONNECTION_STRING}

service:
  pipelines:
    metrics:
      receivers: [prometheus]
      processors: [filter/stale, cumulative_to_delta, filter/empty]
      exporters: [azure_monitor]
    logs:
      receivers: [file_log]
      exporters: [azure_monitor]
