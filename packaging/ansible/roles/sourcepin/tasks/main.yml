- name: Refuse to change several masters at once
  ansible.builtin.assert:
    that: ansible_play_batch | length == 1
    fail_msg: "Set `serial: 1` on the play. An upgrade restarts a master's tunnel and listeners."
    quiet: true

- name: Install or remove sourcepin
  ansible.builtin.include_tasks: "{{ sourcepin_state }}.yml"

- name: Wait for this master to be healthy
  ansible.builtin.uri:
    url: "{{ sourcepin_health_url }}"
    use_proxy: false
  register: sourcepin_health
  until: sourcepin_health.status == 200
  retries: 60
  delay: 2
  when: sourcepin_health_url | length > 0 and not ansible_check_mode
