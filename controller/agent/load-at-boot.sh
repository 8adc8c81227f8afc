#!/bin/sh
# Written by kmod-operator, and removed with the last policy that has loadAtBoot.
# Loads the drivers that are kept beside it. Its output is in: journalctl -u kmod-operator-boot
PATH=/usr/sbin:/usr/bin:/sbin:/bin
state=/var/lib/kmod-operator
run=/run/kmod-operator
fence=/run/modprobe.d/00-kmod-operator-fence.conf
# udev 252 reads modprobe.d again only if its rules have changed too.
rules=/run/udev/rules.d/00-kmod-operator-fence.rules
search_path=/sys/module/firmware_class/parameters/path
read -r boot < /proc/sys/kernel/random/boot_id

field() { sed -n "s/^$1 //p" "$entry"; }

is_loaded() { [ -e "/sys/module/$1/initstate" ]; }

# The agent reports this.
complain() {
  echo "$module: $*"
  echo "$*" >> "$run/$module.complaint"
}

take_out() {
  is_loaded "$1" || return 0
  for holder in $(ls "/sys/module/$1/holders"); do take_out "$holder" || return; done
  rmmod -- "$1" && echo "$1" >> "$run/$module.taken"
}

# The host's options apply, but for those that the policy gives too.
insert() (
  set -f
  options=
  for option in $(modprobe --showconfig --dirname=/nonexistent | sed -n "s/^options $1 //p"); do
    case " $2" in *" ${option%%=*}="*) ;; *) options="$options $option" ;; esac
  done
  insmod -- "$(field files)/$1.ko" "$options $2" && echo "$1" >> "$run/$module.inserted"
)

# The kernel has one extra search path, so ours links every driver's files and those of the path that it replaces.
publish_firmware() {
  [ -d "$(field files)/firmware" ] || return 0
  if [ ! -e "$run/search-path" ]; then
    cat "$search_path" > "$run/search-path"
    rm -rf "$state/firmware"
    mkdir "$state/firmware"
    read -r theirs < "$run/search-path"
    [ ! -d "$theirs" ] || cp -rs "$theirs/." "$state/firmware"
  fi
  cp -rsf "$(field files)/firmware/." "$state/firmware" && printf %s "$state/firmware" > "$search_path"
}

swap() {
  for name in $(field remove); do take_out "$name" || return; done
  publish_firmware || return
  field step | while read -r kind name parameters; do
    case $kind in
      host) modprobe -- "$name" || exit ;;
      insert) insert "$name" "$parameters" || exit ;;
      wish) modprobe -- "$name" || true ;;
    esac
  done
}

# A kubelet sets the same, but too late for this: after an oops the module is stuck, and only a reboot frees its devices.
reboot_on_a_crash() {
  echo 1 > /proc/sys/kernel/panic_on_oops
  [ "$(cat /proc/sys/kernel/panic)" != 0 ] || echo 10 > /proc/sys/kernel/panic
}

# Whether it was loaded. If not, the host has its own modules back.
load_entry() {
  reboot_on_a_crash
  : > "$run/$module.taken"
  : > "$run/$module.inserted"
  for name in $(field fence); do printf 'blacklist %s\ninstall %s /bin/false\n' "$name" "$name"; done > "$fence"
  echo "# See $fence." > "$rules"
  udevadm control --reload
  udevadm settle --timeout=60
  said=$(swap 2>&1) && cp "$entry" "$run/$module.loaded"
  rm "$fence" "$rules"
  udevadm control --reload
  is_ours=" $(field remove) "
  if [ ! -e "$run/$module.loaded" ]; then
    complain "It did not load at boot: $said"
    for name in $(tac "$run/$module.inserted"); do take_out "$name"; done
    is_ours=
  fi
  for name in $(tac "$run/$module.taken"); do
    case $is_ours in *" $name "*) ;; *) modprobe -- "$name" ;; esac
  done
  [ -e "$run/$module.loaded" ]
}

may_load() {
  [ "$(field kernel)" = "$(uname -r)" ] || { echo "$module: kept for another kernel"; return 1; }
  for lower in $(field beneath); do
    load_driver "$lower"
    [ -e "$run/$lower.loaded" ] || { complain "It did not load at boot, since $lower beneath it did not."; return 1; }
  done
  attempts=$state/attempts/$(field attempts)
  [ "$(cat "$attempts" 2> /dev/null | wc -l)" -lt 2 ] || { complain "It did not load at boot, as it is barred."; return 1; }
}

note_attempt() {
  mkdir -p "$state/attempts"
  echo "$boot" >> "$attempts"
  sync "$attempts" "$state/attempts" "$state"
}

# Only a kubelet that has reached the API server runs the agent, which removes the file. The timer also works in a boot
# that ends in emergency mode, as one does whose disks have not appeared.
reboot_unless_the_agent_runs() {
  : > "$run/$module.awaited"
  systemd-run --quiet --unit="kmod-operator-unconfirmed-$module" --on-active=10min \
    --timer-property=DefaultDependencies=no --timer-property=IgnoreOnIsolate=yes --timer-property=AccuracySec=1s \
    --property=DefaultDependencies=no --property="ConditionPathExists=$run/$module.awaited" systemctl reboot
}

is_the_good_build() { grep -qsxF "attempts $(field attempts)" "$state/boot/$module.good"; }

# A build that is not good yet gets one boot, which counts for two until the agent has run.
try_new_build() {
  entry=$run/$module.unconfirmed
  mv "$state/boot/$module.next" "$entry" && sync "$state/boot" || return
  ! is_the_good_build && may_load || { rm "$entry"; return 1; }
  note_attempt
  note_attempt
  reboot_unless_the_agent_runs
  load_entry || { rm "$entry"; return 1; }
}

load_good_build() {
  entry=$state/boot/$module.good
  may_load || return
  note_attempt
  if load_entry; then
    systemctl start --no-block "kmod-operator-attempt@${attempts##*/}.service"
  else
    rm "$attempts"
  fi
}

load_driver() (
  module=$1
  [ ! -e "$run/$module.seen" ] || exit
  : > "$run/$module.seen"
  stand_ins=$(sed -n 's/^stand-ins //p' "$state/boot/$module".*)
  if [ -e "$state/boot/$module.next" ] && try_new_build; then
    echo "$module: loaded a new build"
  elif [ -e "$state/boot/$module.good" ] && load_good_build && [ -e "$run/$module.loaded" ]; then
    echo "$module: loaded"
  else
    for name in $stand_ins; do modprobe -- "$name"; done
  fi
)

mkdir -p "$run" "${fence%/*}" "${rules%/*}"
for kept in "$state"/boot/*.next "$state"/boot/*.good; do
  name=${kept##*/}
  [ ! -e "$kept" ] || load_driver "${name%.*}"
done
exit 0
