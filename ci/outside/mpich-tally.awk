# Reads the list of expected failures, then the harness's TAP file, and prints one row of counts.

function close_run() {
    if (program == "") return
    if (program in is_listed) {
        listed++
        has_failed[program] = 1
    } else {
        failed++
        notes = notes "  FAILED: " program " on " ranks " ranks, run " number " of " FILENAME "\n"
    }
    program = ""
}

FILENAME == ARGV[1] {
    if ($0 ~ /^[a-z]/) is_listed["./" $1] = 1
    next
}
/^(not )?ok / { close_run() }
/^ok .*# SKIP/ { skipped++; next }
/^ok / { passed++; has_passed[$4] = 1 }
/^not ok / { number = $3; program = $5; ranks = $6 }

END {
    close_run()
    for (name in has_passed) {
        if (name in is_listed && !(name in has_failed)) notes = notes "  listed, but passed: " name "\n"
    }
    printf "%-16s %7d %7d %7d %8d\n%s", directory, passed, failed, listed, skipped, notes
    exit failed > 0
}
