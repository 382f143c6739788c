# For /etc/grafana/provisioning/dashboards. Copy numaserve.json into the folder that it names.
apiVersion: 1
providers:
  - name: numaserve
    type: file
    options:
      path: /var/lib/grafana/dashboards/numaserve
