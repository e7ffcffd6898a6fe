galaxy_info:
  role_name: sourcepin
  author: The sourcepin project
  description: Installs, upgrades and removes sourcepin, one master at a time
  license: Apache-2.0
  min_ansible_version: "2.14"
