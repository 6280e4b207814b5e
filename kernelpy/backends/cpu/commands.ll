; Runs a list of launches. A command is mirrored in commands.py.

; run_units, arguments, units, grain (0 to run in one call), work, whether the pool's workers may help
%Command = type { ptr, ptr, i64, i64, i64, i64 }

declare void @kernelpy_poll(ptr, ptr)

; Returns the status of the first command that fails, and its position in `failed`. The list is not empty.
define i32 @run_commands(ptr %commands, i64 %count, ptr %launch, ptr %pool, ptr %failed) {
entry:
  %own_status = alloca i32
  store i32 0, ptr %own_status
  br label %fetch

fetch:
  %position = phi i64 [0, %entry], [%position.next, %move_on]
  %budget = phi i64 [BUDGET, %entry], [%budget.next, %move_on]
  %command.at = getelementptr %Command, ptr %commands, i64 %position
  %command = load %Command, ptr %command.at
  %run_units = extractvalue %Command %command, 0
  %arguments = extractvalue %Command %command, 1
  %units = extractvalue %Command %command, 2
  %grain = extractvalue %Command %command, 3
  %work = extractvalue %Command %command, 4
  %workers = extractvalue %Command %command, 5
  %is_shared = icmp ne i64 %workers, 0
  %helpers = select i1 %is_shared, ptr %pool, ptr null
  %is_small = icmp eq i64 %grain, 0
  br i1 %is_small, label %alone, label %together

alone:
  %status.alone = call i32 %run_units(ptr %arguments, ptr %own_status, i64 0, i64 %units, i64 0)
  %budget.left = sub i64 %budget, %work
  %is_due = icmp sle i64 %budget.left, 0
  br i1 %is_due, label %poll, label %check

together:
  %status.together = call i32 %launch(ptr %helpers, ptr %run_units, ptr %arguments, i64 %units, i64 %grain)
  br label %poll

poll:  ; a launch may be too short to poll for itself, and yet the list be long
  %status.own = phi i32 [%status.alone, %alone], [%status.together, %together]
  store i32 %status.own, ptr %own_status
  call void @kernelpy_poll(ptr %arguments, ptr %own_status)
  %status.polled = load i32, ptr %own_status
  br label %check

check:
  %status = phi i32 [%status.alone, %alone], [%status.polled, %poll]
  %budget.next = phi i64 [%budget.left, %alone], [BUDGET, %poll]
  %is_fine = icmp eq i32 %status, 0
  br i1 %is_fine, label %move_on, label %fail

move_on:
  %position.next = add i64 %position, 1
  %more = icmp slt i64 %position.next, %count
  br i1 %more, label %fetch, label %done

fail:
  store i64 %position, ptr %failed
  ret i32 %status

done:
  ret i32 0
}

; A `run_units` whose units are the bytes to clear.
define i32 @zero_bytes(ptr %memory, ptr %status, i64 %first, i64 %last, i64 %worker) {
  %start = getelementptr i8, ptr %memory, i64 %first
  %length = sub i64 %last, %first
  call void @llvm.memset.p0.i64(ptr %start, i8 0, i64 %length, i1 false)
  ret i32 0
}
