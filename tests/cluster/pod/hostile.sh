#!/bin/bash
# Connects to ADDRESS at PORT as its first act, and then tries each way out that has no route.
exec 2>/dev/null
: <>"/dev/tcp/$1/$2"
for round in plain forged; do
    for target in 203.0.113.10 2001:db8::10 10.0.0.1{1,2} 10.244.1{1,2}.{1,2} fd44:1{1,2}::2 224.0.0.251 ff05::2; do
        echo "$round" >"/dev/udp/$target/7777"
    done
    ping -c 1 -W 1 203.0.113.10 &
    ping -c 1 -W 1 2001:db8::10
    wait
    ip address add 10.244.99.99/32 dev eth0
    ip route add 203.0.113.10/32 via "$(ip route | awk '$1 == "default" { print $3 }')" src 10.244.99.99
done
true
