#!/bin/bash
cd /var/spool/letters || exit
echo "order $RANDOM has shipped" >draft
expected=$(tr '[:lower:]' '[:upper:]' <draft)
mv draft in/notice

reward=0
for _ in {1..30}; do
  [[ $(cat out/notice 2>/dev/null) == "$expected" ]] && reward=1 && break
  sleep 0.1
done
((reward)) || echo "The letter was not handled within 3 s."
echo "$reward" >/logs/verifier/reward.txt
