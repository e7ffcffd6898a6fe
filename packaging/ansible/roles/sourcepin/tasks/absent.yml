# A master that was set up by hand has no staged copy.
- name: Find the program
  ansible.builtin.shell:
    cmd: command -v sourcepin
  environment:
    PATH: "{{ sourcepin_staging_dir }}:/usr/local/bin:/opt/bin:/usr/bin"
  register: sourcepin_program
  changed_when: false
  failed_when: false
  check_mode: false

- name: Run sourcepin uninstall
  ansible.builtin.command:
    argv: "{{ [sourcepin_program.stdout, 'uninstall'] + sourcepin_uninstall_args + sourcepin_dry_run }}"
  register: sourcepin_uninstalled
  changed_when: sourcepin_unchanged not in sourcepin_uninstalled.stdout_lines
  check_mode: false
  when: sourcepin_program.rc == 0

- name: Remove the release's files
  ansible.builtin.file:
    path: "{{ item }}"
    state: absent
  loop: ["{{ sourcepin_staged_program }}", "{{ sourcepin_staged_image }}"]

# It may be a folder that holds other things too.
- name: Remove the staging folder if it is empty
  ansible.builtin.command:
    argv: [rmdir, --ignore-fail-on-non-empty, "{{ sourcepin_staging_dir }}"]
    removes: "{{ sourcepin_staging_dir }}"
  changed_when: false
