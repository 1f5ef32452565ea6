# For a Prometheus in the cluster that may list and watch the pods of gresgate's namespace.
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: gresgate
    kubernetes_sd_configs:
      - role: pod
        namespaces: {names: [gresgate-system]}
    relabel_configs:
      - source_labels: [__meta_kubernetes_pod_label_app_kubernetes_io_name, __meta_kubernetes_pod_container_port_name]
        regex: gresgate(-agent)?;status
        action: keep
      - source_labels: [__meta_kubernetes_pod_name]
        target_label: instance
