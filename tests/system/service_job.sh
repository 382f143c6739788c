#!/bin/bash
# Runs in the two-node virtual machine, under systemd. Each line that it prints starts with a label, by which
# test_service.py finds it.
set -eu
package=$1 model=$2
url=http://127.0.0.1:8080 config=/etc/numaserve/numaserve.toml
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
trap 'journalctl --no-pager -n 80 -u numaserve >&2' EXIT

label() { sed -e "s/^/$1 /" -e "\$a\\"; } # and ends the last line
status() { busybox wget -qO- $url/status 2>/dev/null || :; }
await() { until [ "$(status | grep -o "$1" | wc -l)" = "$2" ]; do sleep 0.5; done; }
show() { systemctl show numaserve --value --property "$1"; }
ask() {
  local body='{"prompt": "a", "ignore_eos": true, "logit_bias": {"100": 100}, '"$1}"
  busybox wget -SqO- --header "authorization: Bearer ${2-hush}" --post-data "$body" $url/v1/completions 2>&1 || :
}

rm -f /usr/sbin/policy-rc.d # a container's, which bars packages from restarting services
dpkg --no-triggers --install "$package" >&2
{ systemctl is-active numaserve || :; } | label installed
systemd-analyze security --offline=true /lib/systemd/system/numaserve.service | tail -1 | label security

install -D -m 644 "$model" /srv/models/tiny.gguf
echo hush >/etc/numaserve/secrets/agents
# As the file's comments say.
sed -i -e 's|^source = .*|source = "/srv/models/tiny.gguf"|' -e '/^# \[\[key/,$s/^# //' $config
mkdir -p /etc/systemd/system/numaserve.service.d
printf '[Service]\nWatchdogSec=15\nRestartSec=0\n' >/etc/systemd/system/numaserve.service.d/quick.conf
systemctl daemon-reload

systemctl start numaserve
ask '"max_tokens": 1' | label "at once"
await '"idle"' 2
status | label started
stat -c %U "/proc/$(show MainPID)" | label user
ask '"max_tokens": 200' | label both &
await '"busy"' 1
ask '"max_tokens": 1' | label both
wait
ask '"max_tokens": 1' wrong | label "wrong key"
show StatusText | label text
journalctl --no-pager -u numaserve -o json KEY=agents | label journal
{ setpriv --reuid nobody numaserve reload 2>&1 || :; } | label stranger

sed -i 's/^name = "chat"/&\ncontext = 400/' $config
echo changed >/etc/numaserve/secrets/agents
systemctl reload numaserve
status | label reloaded
{ ask '"max_tokens": 1' hush; ask '"max_tokens": 1' changed; } | label "new secret"
echo hush >/etc/numaserve/secrets/agents
numaserve reload | label "by hand"
cp $config /tmp/good.toml
echo 'queu = 1' >>$config
{ systemctl reload numaserve 2>/dev/null || echo "failed, $(systemctl is-active numaserve)"; } | label "bad reload"
cp /tmp/good.toml $config

daemon=$(show MainPID)
kill -KILL "$(status | grep -o '"pid":[0-9]*' | head -1 | cut -d: -f2)"
await '"last_failure":"killed"' 1
await '"idle"' 2
echo "$((daemon == $(show MainPID))) $(show NRestarts)" | label "after the kill"

kill -STOP "$daemon"
until [ "$(show NRestarts)" = 1 ] && systemctl -q is-active numaserve; do sleep 1; done
journalctl --no-pager -u numaserve -o cat | grep -i 'watchdog timeout' | label hung

daemon=$(show MainPID)
dpkg --no-triggers --install "$package" >&2
cmp $config /tmp/good.toml
echo "$((daemon != $(show MainPID))) $(systemctl is-active numaserve)" | label upgraded
find /var/cache/numaserve -type f | wc -l | label "cached"

ask '"max_tokens": 390, "stream": true' >/tmp/stream &
await '"busy"' 1
grep -c DONE /tmp/stream | label "done before the stop"
systemctl stop numaserve
wait
label stream </tmp/stream
show Result | label stopped

systemctl start numaserve.socket
ask '"max_tokens": 1' | label activated
systemctl reload numaserve
systemctl restart --no-block numaserve
for _ in 1 2 3 4 5 6 7 8 9 10; do ask '"max_tokens": 20' | label activated; done
systemctl stop numaserve.socket numaserve

echo 'queu = 1' >>$config
systemctl start numaserve 2>/dev/null || sleep 3
echo "$(show ActiveState) $(show ExecMainStatus) $(show NRestarts)" | label "bad config"

cp /tmp/good.toml $config
systemctl start numaserve
dpkg --no-triggers --purge numaserve >&2
echo "$(status)$(ls /var/cache/numaserve $config 2>/dev/null)" | label purged
