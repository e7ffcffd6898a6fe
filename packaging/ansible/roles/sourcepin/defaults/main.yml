# meta/argument_specs.yml describes each.
sourcepin_state: present
sourcepin_install_args: []
sourcepin_uninstall_args: []
sourcepin_config: ""
sourcepin_health_url: ""
sourcepin_staging_dir: /opt/sourcepin
