#!/bin/bash
# Runs the scripts that the test sends through a virtual serial port. Each field ends with a zero
# byte. A request is a script, and its answer is the exit status, the output and the error output.

until port=$(compgen -G '/dev/vport*'); do sleep 0.2; done
exec 3<>"$port"
printf 'booted\0' >&3
while IFS= read -r -d '' script <&3; do
    bash -e -c "$script" </dev/null >/run/agent.out 2>/run/agent.err 3>&-
    printf '%s\0' "$?" "$(</run/agent.out)" "$(</run/agent.err)" >&3
done
