#!/usr/bin/env bash
# Counts the instructions of each call on the 8-byte path with callgrind, and fails over a budget.
# usage: instructions.sh BIN_DIR   The budgets are for a release build on x86-64.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"
use_build "${1:-}"

# With hmem, the endpoints ask for FI_HMEM and offer FI_MR_HMEM, and the buffers are in host memory.
# Weft offers FI_HMEM only beside a GPU, so those runs load the CUDA stand-in.
# With msg, they are connected endpoints with host buffers.
columns=(domain-host safe-host domain-hmem safe-hmem safe-msg)

# Each row has a scenario of benchmarks/instructions.c, the calls to add up (* is all of them), a
# budget for each column (- is none), and a title. The budgets stand only here.
rows='
tinject       tinject                     105  105  110  110  105  fi_tinject
tsend         tsend                       155  155  160  160  155  fi_tsend
tsendmsg      tsendmsg                    175  175  185  185  175  fi_tsendmsg
tinject       trecv                        90   90  100  100   90  fi_trecv
tsendmsg      trecvmsg                     95   95  100  100   95  fi_trecvmsg
tinject       target_poll                 205  205  205  205  205  fi_cq_read of a receive
tsend         initiator_poll              200  200  200  200  200  fi_cq_read of a send
tinject       empty_poll                   50   50   50   50   50  an empty poll
tinject       tinject+trecv+target_poll   380  380  400  400  380  a message: inject, receive, read
tsendmsg      *                           670  670  690  690  670  a message by *msg, with both reads
write         write                       290  290  290  290  290  fi_write
writemsg      writemsg                    345  345  345  345  345  fi_writemsg
write         *                          1650 1650 1650 1650 1650 a write, with the polls of both sides
read          read                        255  255  255  255  255  fi_read
readmsg       readmsg                     280  280  280  280  280  fi_readmsg
read          *                          1800 1800 1800 1800 1800 a read, with the polls of both sides
atomic        atomic                      450  450  450  450  450  fi_atomic
atomicmsg     atomicmsg                   460  460  460  460  460  fi_atomicmsg
atomic        *                          2200 2200 2200 2200 2200 an add, with the polls of both sides
fetch_atomic  fetch_atomic                490  490  500  500  490  fi_fetch_atomic
fetch_atomic  *                          2350 2350 2350 2350 2350 a fetch, with the polls of both sides
'

# Prints "SCENARIO CALL INSTRUCTIONS" for each counted function in a dump, from the inclusive cost
# on the line after each call to it. The dump's label holds the scenario and its number of rounds.
read_dump() {
    awk '/^desc: Trigger: Client Request:/ { scenario = $5; rounds = $6 }
        /^cfn=/ { callee = $0 }
        /^calls=/ && sub(/^cfn=count_/, "", callee) { getline; cost[callee] += $2 }
        END { for (call in cost) print scenario, call, cost[call] / rounds }' "$1"
}

# Keeps the median of each call's batches. Callgrind is so slow that Weft now and then takes the
# program for one that seldom polls, and makes a burst of full polls. That spoils a few batches.
medians() {
    sort -k 1,3 -k 4,4g | awk '{ lines[$1, $2, $3, ++count[$1, $2, $3]] = $0 }
        END { for (call in count) print lines[call, int((count[call] + 1) / 2)] }'
}

locate=("$bin/weft-stand-ins")
[[ -x ${locate[0]} ]] || locate=(cargo run -q --locked --manifest-path "$root/Cargo.toml" -p weft-stand-ins --)
stand_in=$("${locate[@]}" cuda)

cc -O2 -Wall -Wextra -Werror -o "$scratch/instructions" "$root/benchmarks/instructions.c" -lfabric
for column in "${columns[@]}"; do
    threading=${column%-*} memory=${column#*-} variables=("FI_PROVIDER=${FI_PROVIDER:-weft}")
    [[ $memory != hmem ]] || variables+=("LD_LIBRARY_PATH=$stand_in${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}")
    # Without fair scheduling, a polling thread can keep the progress thread from making a connection.
    env "${variables[@]}" timeout 300 valgrind --quiet --tool=callgrind --fair-sched=yes --instr-atstart=no \
        --read-inline-info=no --compress-strings=no --callgrind-out-file="$scratch/$column" \
        "$scratch/instructions" "$threading" "$memory" || fail "instructions $threading $memory"
    for dump in "$scratch/$column".*; do
        read_dump "$dump" | sed "s/^/$column /"
    done
done | medians >"$scratch/counts"

awk -v names="${columns[*]}" '
    BEGIN {
        count = split(names, columns)
        printf "%-38s", "Instructions / budget"
        for (c = 1; c <= count; c++) printf "%14s", columns[c]
        print ""
    }
    NR == FNR { cost[$1, $2, $3] = $4; cost[$1, $2, "*"] += $4; next }
    NF {
        title = $(count + 3)
        for (word = count + 4; word <= NF; word++) title = title " " $word
        printf "%-38s", title
        for (c = 1; c <= count; c++) {
            sum = 0
            for (i = split($2, calls, "+"); i > 0; i--) {
                if (!cost[columns[c], $1, calls[i]]) problems = problems "\nnot counted: " calls[i]
                sum += cost[columns[c], $1, calls[i]]
            }
            sum = int(sum + 0.5)
            budget = $(c + 2)
            printf "%14s", budget == "-" ? sum : sum " / " budget
            if (budget != "-" && sum > budget + 0)
                problems = problems "\nover budget: " title " (" columns[c] ")"
        }
        print ""
    }
    END { if (problems) { print problems; exit 1 } }
' "$scratch/counts" - <<<"$rows" || fail "the instruction budgets"
