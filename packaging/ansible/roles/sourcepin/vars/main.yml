sourcepin_architectures: {x86_64: amd64, aarch64: arm64}
sourcepin_stem: "sourcepin-{{ sourcepin_version }}-linux-{{ sourcepin_architectures[ansible_facts.architecture] }}"
sourcepin_staged_program: "{{ sourcepin_staging_dir }}/sourcepin"
sourcepin_staged_image: "{{ sourcepin_staging_dir }}/sourcepin.oci.tar"
sourcepin_files:
  - {name: "{{ sourcepin_stem }}", dest: "{{ sourcepin_staged_program }}", mode: "0755"}
  - {name: "{{ sourcepin_stem }}.oci.tar", dest: "{{ sourcepin_staged_image }}", mode: "0644"}
sourcepin_dry_run: "{{ ['--dry-run'] if ansible_check_mode else [] }}"
# The last line of `install` and `uninstall`, when the master was as it should be.
sourcepin_unchanged: nothing had to change
