# Prometheus alert rules. They expect the scrape job to be called `sourcepin`.
groups:
  - name: sourcepin
    rules:
      - alert: SourcepinDown
        expr: up{job="sourcepin"} == 0 or absent(up{job="sourcepin"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: sourcepin does not answer, so nothing repairs the route, and any tunnel or listener is down.
      - alert: SourcepinNotPinned
        expr: sourcepin_pinned == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: etcd's peer dials are not pinned. `sourcepin status` on the node says why.
      - alert: SourcepinNotReady
        expr: sourcepin_ready == 0 unless sourcepin_pinned == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: sourcepin is not ready. /readyz on the node says why.
      # A failed `original_source_san` is no fault. On the way out it shows that the pin was needed,
      # and at a `peers` listener that `admit_from` was. The next rule counts the peers that are refused.
      # A failed `inbound` check is another node's fault, which SourcepinPeerSourceRejected reports.
      - alert: SourcepinChecksFailing
        expr: |
          increase(sourcepin_checks_total{verdict="fail", path!="inbound"}[10m]) > 0
          unless sourcepin_checks_total{check="original_source_san"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Connections keep failing the check {{ $labels.check }}. `sourcepin status` on the node lists them.
      - alert: SourcepinPeersRefused
        expr: increase(sourcepin_connections_total{path="peers", outcome=~"denied|handshake_failed"}[10m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The listener {{ $labels.listener }} keeps refusing peers. `sourcepin status` on the node lists them.
      - alert: SourcepinPeersHangUp
        expr: sourcepin_peers{state="dropped"} > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} peers keep hanging up on this member's dials. Run `sourcepin doctor` on the node."
      - alert: SourcepinPeerUnreachable
        expr: sum without (state) (sourcepin_peers{state=~"unreachable|silent"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} peers do not answer this member's dials. `sourcepin status` on the node names them."
      - alert: SourcepinPeerSourceRejected
        expr: sourcepin_rejected_sources > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: An address ({{ $labels.kind }}) keeps dialling the peer port and being dropped. `sourcepin status` on the node names the member behind it.
      - alert: SourcepinProtectionIncomplete
        expr: sourcepin_protection_incomplete == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The node's protection is incomplete ({{ $labels.reason }}). `sourcepin status` on the node says what to do.
      - alert: SourcepinRecordsDropped
        expr: increase(sourcepin_records_dropped_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Records were lost to a flood or a blocked output, so `sourcepin audit` cannot cover that time.
      - alert: SourcepinCertificateExpiring
        expr: sourcepin_certificate_expiry_timestamp_seconds - time() < 30 * 86400 >= 7 * 86400
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.file }} expires within 30 days."
      - alert: SourcepinCertificateAboutToExpire
        expr: sourcepin_certificate_expiry_timestamp_seconds - time() < 7 * 86400
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.file }} expires within 7 days, or has expired."
      - alert: SourcepinConfigRefused
        expr: sourcepin_last_reload_successful == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: sourcepin refused its new config and runs on the old one. It would not survive a restart.
      - alert: SourcepinRouteContested
        expr: increase(sourcepin_route_repairs_total[30m]) > 10
        labels: {severity: warning}
        annotations:
          summary: Something keeps removing sourcepin's routing rule or route.
