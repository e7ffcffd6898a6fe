# Installs or upgrades sourcepin on the group `masters`, or with -e sourcepin_state=absent removes it.
- name: Manage sourcepin
  hosts: "{{ sourcepin_hosts | default('masters') }}"
  become: true
  gather_facts: false
  # One master at a time, and no further after a failure.
  serial: 1
  any_errors_fatal: true
  roles:
    - sourcepin
