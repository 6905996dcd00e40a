#!/bin/bash
export LC_ALL=C
{
  echo email,plan,updated
  {
    tail -n +2 crm.csv
    tail -n +2 newsletter.csv | tr -d '\r' | awk -F, -v OFS=, '{ print $2, $3, $1 }'
  } | tr '[:upper:]' '[:lower:]' | sort -t, -k1,1 -k3,3r | awk -F, '!seen[$1]++'
} >contacts.csv
