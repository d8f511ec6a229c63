#!/usr/bin/env bash
# Installs Debian's Slurm, munge and iproute2 where they are absent, and starts none of their services.
set -euo pipefail

packages=()
services=()
for entry in ip:iproute2 srun:slurm-client slurmd:slurmd slurmctld:slurmctld munged:munge; do
  if ! command -v "${entry%:*}" >/dev/null; then
    packages+=("${entry#*:}")
    case $entry in slurmd:* | slurmctld:* | munged:*) services+=("${entry#*:}") ;; esac
  fi
done
((${#packages[@]})) || exit 0

# Packages ask this file before they start a service. A policy of the machine's own stays.
policy=/usr/sbin/policy-rc.d
if [[ ! -e $policy ]]; then
  trap 'rm -f $policy' EXIT
  printf '#!/bin/sh\nexit 101\n' >$policy
  chmod +x $policy
fi
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${packages[@]}"

# Nor at the next boot.
for service in "${services[@]}"; do
  update-rc.d "$service" disable
done
