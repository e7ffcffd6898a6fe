TOOL_GROUPS += systemd
