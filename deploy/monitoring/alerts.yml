groups:
  - name: afresh
    rules:
      # The run itself judges its alarms, by monitor.limits, so that every view agrees.
      - alert: AfreshAlarm
        expr: afresh_alarm == 1 and on (run) afresh_state{state="running"} == 1
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "Run {{ $labels.run }} raises {{ $labels.name }}. `afresh status` names the setting to change."

      - alert: AfreshNoSteps
        expr: changes(afresh_step[30m]) == 0 and afresh_step offset 30m and on (run) afresh_state{state="running"} == 1
        labels: { severity: critical }
        annotations:
          summary: "Run {{ $labels.run }} has taken no step in 30 minutes."

      - alert: AfreshSupervisorStuck
        expr: time() - afresh_snapshot_timestamp_seconds > 300 and on (run) afresh_state{state="running"} == 1
        labels: { severity: critical }
        annotations:
          summary: "The snapshot of run {{ $labels.run }} is over 5 minutes old."

      - alert: AfreshKeepsRecovering
        expr: changes(afresh_generation[30m]) >= 3
        labels: { severity: warning }
        annotations:
          summary: "Run {{ $labels.run }} keeps going back to its checkpoint. See run.log."

      - alert: AfreshActorsMissing
        expr: afresh_actors_serving < afresh_actors_wanted and on (run) afresh_state{state="running"} == 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Run {{ $labels.run }} has fewer actors than it wants. See run.log."

      # A run takes its /metrics with it when it ends, so one that was near its end has only finished.
      - alert: AfreshGone
        expr: last_over_time(afresh_progress[30m]) < 0.99 unless on (run) afresh_progress
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Run {{ $labels.run }} was stopped or lost before its end."
