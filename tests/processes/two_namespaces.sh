#!/bin/bash
# two_namespaces.sh MPIRUN MILLRACE: trains between two network namespaces, which stand for hosts,
# and compares the weights with those of one process. Both are new, so no other network is touched.
set -eu

skip() {
  echo "skipped: $1"
  exit 77
}

PATH=$PATH:/usr/sbin:/sbin
if [[ $1 != --inside ]]; then
  for tool in ip unshare nsenter; do
    command -v $tool >/dev/null || skip "$tool is missing; install iproute2 and util-linux"
  done
  flags=(--net --uts)
  ((EUID == 0)) || flags+=(--map-root-user)
  why=$(unshare "${flags[@]}" true 2>&1) || skip "network namespaces cannot be made here: $why"
  exec unshare "${flags[@]}" "$0" --inside "$@"
fi
mpirun=$2
millrace=$3
scratch=$(mktemp -d)
cd "$scratch"

mkfifo ready
unshare --net --uts sh -c 'echo >ready; exec sleep 300' >/dev/null 2>&1 &
far=$!
trap 'kill $far; rm -rf "$scratch"' EXIT
read -r <ready
there() { nsenter --target $far --net --uts "$@"; }

why=$(ip link add near type veth peer name far netns $far 2>&1) ||
  skip "a pair of virtual interfaces cannot be made here: $why"
hostname near
there hostname far
ip address add 192.0.2.1/24 dev near
there ip address add 192.0.2.2/24 dev far
ip link set lo up
ip link set near up
there ip link set lo up
there ip link set far up

# Takes the place of ssh.
printf '#!/bin/sh\nshift\nexec nsenter --target %s --net --uts sh -c "$*"\n' $far >enter
chmod +x enter

job=(train --model cnn --widths "4,4,8" --image-size 8 --data synthetic --batch 16 --steps 5
  --stages 2 --threads 1)
"$millrace" "${job[@]}" --devices cpu:0,cpu:1,cpu:2,cpu:3 --save one.safetensors
# Arguments: the ranks on each host, then more flags.
expect_the_same_weights() {
  rm -f net? two.safetensors
  # shellcheck disable=SC2016
  "$mpirun" --allow-run-as-root --bind-to none --host "192.0.2.1:$1,192.0.2.2:$1" -n $((2 * $1)) \
    --mca plm_rsh_agent "$scratch/enter" --mca btl self,tcp --mca pml ob1 \
    sh -c 'readlink /proc/self/ns/net >"net$OMPI_COMM_WORLD_RANK"; exec "$@"' sh \
    "$millrace" "${job[@]}" "${@:2}" --save two.safetensors
  [[ $(<net0) != "$(<"net$1")" ]]
  cmp one.safetensors two.safetensors
}
expect_the_same_weights 1 --devices cpu:0,cpu:1
expect_the_same_weights 2 --devices cpu:0 --neighbours replicas # The stages cross the network.
