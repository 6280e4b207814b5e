; The thread pool. One launch uses it at a time; a launch that finds it busy, or is given no pool, runs alone.
;
; Each thread has a share of the units, which keeps its data in its own cache from one launch to the
; next. It takes them a grain at a time, and then helps with the others' shares. An idle worker spins
; for a while before it sleeps. Threads and locks are CPython's, which are portable and need no GIL.
;
; The caller polls for signals after every so many grains, and while it waits for the workers.

; One cache line each. The fields that Python sets are mirrored in pool.py.
%Share = type { i64, i64, i32, ptr, ptr, i64, [2 x i64] }  ; next, stop, is_asleep, lock, pool, number
%Pool = type {
  i64, ptr, i32, [5 x i64],            ; threads, shares, is_busy
  i64, i32, [6 x i64],                 ; launches so far, is_open
  ptr, ptr, i64, i32, [4 x i64],       ; run_units, arguments, grain, status
  i32                                  ; workers inside
}

declare i32 @PyThread_acquire_lock(ptr, i32)
declare i32 @PyThread_acquire_lock_timed(ptr, i64, i32)
declare void @PyThread_release_lock(ptr)
declare void @kernelpy_poll(ptr, ptr)

define i32 @launch(ptr %pool, ptr %run_units, ptr %arguments, i64 %units, i64 %grain) {
entry:
  %has_pool = icmp ne ptr %pool, null
  br i1 %has_pool, label %claim, label %alone

claim:
  %is_busy = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %was_busy = atomicrmw xchg ptr %is_busy, i32 1 acquire
  %is_ours = icmp eq i32 %was_busy, 0
  br i1 %is_ours, label %describe, label %alone

alone:
  %result = call i32 @alone(ptr %run_units, ptr %arguments, i64 %units, i64 %grain)
  ret i32 %result

describe:
  %threads = load i64, ptr %pool
  %run_units.at = getelementptr %Pool, ptr %pool, i64 0, i32 7
  %arguments.at = getelementptr %Pool, ptr %pool, i64 0, i32 8
  %grain.at = getelementptr %Pool, ptr %pool, i64 0, i32 9
  %status.at = getelementptr %Pool, ptr %pool, i64 0, i32 10
  store ptr %run_units, ptr %run_units.at
  store ptr %arguments, ptr %arguments.at
  store i64 %grain, ptr %grain.at
  store i32 0, ptr %status.at
  %units.padded = add i64 %units, %threads
  %units.rounded = sub i64 %units.padded, 1
  %each = udiv i64 %units.rounded, %threads
  br label %deal

deal:
  %dealt = phi i64 [0, %describe], [%dealt.next, %deal]
  %dealt.next = add i64 %dealt, 1
  %share = call ptr @share(ptr %pool, i64 %dealt)
  %stop.at = getelementptr %Share, ptr %share, i64 0, i32 1
  %start = mul i64 %dealt, %each
  %stop.whole = add i64 %start, %each
  %stop = call i64 @llvm.smin.i64(i64 %stop.whole, i64 %units)
  store i64 %start, ptr %share
  store i64 %stop, ptr %stop.at
  %more = icmp slt i64 %dealt.next, %threads
  br i1 %more, label %deal, label %open

open:
  %launches = getelementptr %Pool, ptr %pool, i64 0, i32 4
  %is_open = getelementptr %Pool, ptr %pool, i64 0, i32 5
  store atomic i32 1, ptr %is_open seq_cst, align 4
  atomicrmw add ptr %launches, i64 1 seq_cst
  call void @work(ptr %pool, i64 0)
  store atomic i32 0, ptr %is_open seq_cst, align 4
  %inside.at = getelementptr %Pool, ptr %pool, i64 0, i32 12
  br label %wait

wait:
  %spins = phi i64 [0, %open], [%spins.next, %rest], [%spins.next, %poll]
  %inside = load atomic i32, ptr %inside.at seq_cst, align 4
  %is_empty = icmp eq i32 %inside, 0
  br i1 %is_empty, label %done, label %rest

rest:
  %spins.next = add i64 %spins, 1
  call void @relax()
  %is_patient = icmp slt i64 %spins, SPINS
  br i1 %is_patient, label %wait, label %doze

doze:  ; the last worker may need this core
  call void @await_workers(ptr %pool, ptr %inside.at)
  br label %poll

poll:
  call void @kernelpy_poll(ptr %arguments, ptr %status.at)
  br label %wait

done:
  %status = load i32, ptr %status.at
  store atomic i32 0, ptr %is_busy release, align 4
  ret i32 %status
}

define internal i32 @alone(ptr %run_units, ptr %arguments, i64 %units, i64 %grain) noinline {
entry:
  %status.at = alloca i32
  store i32 0, ptr %status.at
  br label %run

run:
  %runs = phi i64 [1, %entry], [%runs.next, %move_on]
  %first = phi i64 [0, %entry], [%last, %move_on]
  %status = call i32 @run_grain(
    ptr %run_units, ptr %arguments, ptr %status.at, i64 %first, i64 %grain, i64 %units, i64 %runs, i64 0)
  %is_fine = icmp eq i32 %status, 0
  br i1 %is_fine, label %move_on, label %done

move_on:
  %runs.next = add i64 %runs, 1
  %last = add i64 %first, %grain
  %more = icmp slt i64 %last, %units
  br i1 %more, label %run, label %done

done:
  ret i32 %status
}

; Sleeps until the last worker leaves, or it is time to poll. Short sleeps would not do: on Windows they last 15 ms.
define internal void @await_workers(ptr %pool, ptr %inside.at) noinline {
entry:
  %share = call ptr @share(ptr %pool, i64 0)
  %is_asleep = getelementptr %Share, ptr %share, i64 0, i32 2
  %lock.at = getelementptr %Share, ptr %share, i64 0, i32 3
  %lock = load ptr, ptr %lock.at
  store atomic i32 1, ptr %is_asleep seq_cst, align 4
  %inside = load atomic i32, ptr %inside.at seq_cst, align 4
  %is_empty = icmp eq i32 %inside, 0
  br i1 %is_empty, label %reconsider, label %sleep

sleep:
  %acquired = call i32 @PyThread_acquire_lock_timed(ptr %lock, i64 TIMEOUT, i32 0)
  %is_woken = icmp eq i32 %acquired, 1
  br i1 %is_woken, label %done, label %reconsider

reconsider:  ; as for a worker, whoever else has cleared is_asleep owes one release of the lock
  %was_asleep = atomicrmw xchg ptr %is_asleep, i32 0 seq_cst
  %is_owed = icmp eq i32 %was_asleep, 0
  br i1 %is_owed, label %collect, label %done

collect:
  call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  br label %done

done:
  ret void
}

define void @worker(ptr %share) {
entry:
  %is_asleep = getelementptr %Share, ptr %share, i64 0, i32 2
  %lock.at = getelementptr %Share, ptr %share, i64 0, i32 3
  %pool.at = getelementptr %Share, ptr %share, i64 0, i32 4
  %number.at = getelementptr %Share, ptr %share, i64 0, i32 5
  %lock = load ptr, ptr %lock.at
  %pool = load ptr, ptr %pool.at
  %number = load i64, ptr %number.at
  %launches.at = getelementptr %Pool, ptr %pool, i64 0, i32 4
  %is_open.at = getelementptr %Pool, ptr %pool, i64 0, i32 5
  %inside = getelementptr %Pool, ptr %pool, i64 0, i32 12
  br label %watch

watch:
  %seen = phi i64 [0, %entry], [%seen, %rest], [%seen, %reconsider], [%seen, %sleep], [%launches, %left]
  %spins = phi i64 [0, %entry], [%spins.next, %rest], [0, %reconsider], [0, %sleep], [0, %left]
  %launches = load atomic i64, ptr %launches.at seq_cst, align 8
  %is_new = icmp ne i64 %launches, %seen
  br i1 %is_new, label %enter, label %rest

rest:
  %spins.next = add i64 %spins, 1
  call void @relax()
  %is_patient = icmp slt i64 %spins, SPINS
  br i1 %is_patient, label %watch, label %tire

tire:  ; whoever clears is_asleep owes one release of the lock, unless it is this thread
  store atomic i32 1, ptr %is_asleep seq_cst, align 4
  %latest = load atomic i64, ptr %launches.at seq_cst, align 8
  %is_quiet = icmp eq i64 %latest, %seen
  br i1 %is_quiet, label %sleep, label %reconsider

reconsider:
  %was_asleep = atomicrmw xchg ptr %is_asleep, i32 0 seq_cst
  %is_owed = icmp eq i32 %was_asleep, 0
  br i1 %is_owed, label %sleep, label %watch

sleep:
  call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  br label %watch

enter:  ; the launch cannot return while a worker is inside
  atomicrmw add ptr %inside, i32 1 seq_cst
  %is_open = load atomic i32, ptr %is_open.at seq_cst, align 4
  %is_late = icmp eq i32 %is_open, 0
  br i1 %is_late, label %leave, label %help

help:
  call void @work(ptr %pool, i64 %number)
  br label %leave

leave:
  %were_inside = atomicrmw sub ptr %inside, i32 1 seq_cst
  %is_last = icmp eq i32 %were_inside, 1
  br i1 %is_last, label %wake_caller, label %left

wake_caller:
  call void @wake(ptr %pool, i64 0)
  br label %left

left:
  br label %watch
}

; Wakes two more threads, so that the cost of waking spreads over a tree, then runs all that is left.
define internal void @work(ptr %pool, i64 %number) noinline {
entry:
  %threads = load i64, ptr %pool
  %run_units.at = getelementptr %Pool, ptr %pool, i64 0, i32 7
  %arguments.at = getelementptr %Pool, ptr %pool, i64 0, i32 8
  %grain.at = getelementptr %Pool, ptr %pool, i64 0, i32 9
  %status.at = getelementptr %Pool, ptr %pool, i64 0, i32 10
  %run_units = load ptr, ptr %run_units.at
  %arguments = load ptr, ptr %arguments.at
  %grain = load i64, ptr %grain.at
  %twice = mul i64 %number, 2
  %left = add i64 %twice, 1
  %right = add i64 %twice, 2
  call void @wake(ptr %pool, i64 %left)
  call void @wake(ptr %pool, i64 %right)
  br label %visit

visit:
  %visited = phi i64 [0, %entry], [%visited.next, %move_on]
  %runs.before = phi i64 [1, %entry], [%runs, %move_on]
  %ahead = add i64 %number, %visited
  %owner = urem i64 %ahead, %threads
  %share = call ptr @share(ptr %pool, i64 %owner)
  %stop.at = getelementptr %Share, ptr %share, i64 0, i32 1
  %stop = load i64, ptr %stop.at
  br label %look

look:
  %runs = phi i64 [%runs.before, %visit], [%runs.next, %run]
  %next = load atomic i64, ptr %share monotonic, align 8
  %has_more = icmp slt i64 %next, %stop
  br i1 %has_more, label %claim, label %move_on

claim:
  %first = atomicrmw add ptr %share, i64 %grain monotonic
  %is_won = icmp slt i64 %first, %stop
  br i1 %is_won, label %run, label %move_on

run:
  %status = call i32 @run_grain(
    ptr %run_units, ptr %arguments, ptr %status.at, i64 %first, i64 %grain, i64 %stop, i64 %runs, i64 %number)
  %runs.next = add i64 %runs, 1
  %is_fine = icmp eq i32 %status, 0
  br i1 %is_fine, label %look, label %fail

fail:
  atomicrmw or ptr %status.at, i32 %status monotonic
  ret void

move_on:
  %visited.next = add i64 %visited, 1
  %more = icmp slt i64 %visited.next, %threads
  br i1 %more, label %visit, label %done

done:
  ret void
}

; Returns the status. `runs` counts this thread's grains.
define internal i32 @run_grain(
  ptr %run_units, ptr %arguments, ptr %status.at, i64 %first, i64 %grain, i64 %stop, i64 %runs, i64 %worker
) alwaysinline {
entry:
  %last.whole = add i64 %first, %grain
  %last = call i64 @llvm.smin.i64(i64 %last.whole, i64 %stop)
  %status = call i32 %run_units(ptr %arguments, ptr %status.at, i64 %first, i64 %last, i64 %worker)
  %since_poll = urem i64 %runs, GRAINS
  %is_time = icmp eq i64 %since_poll, 0
  %is_fine = icmp eq i32 %status, 0
  %is_due = and i1 %is_time, %is_fine
  br i1 %is_due, label %poll, label %done

poll:
  call void @kernelpy_poll(ptr %arguments, ptr %status.at)
  %polled = load atomic i32, ptr %status.at monotonic, align 4
  ret i32 %polled

done:
  ret i32 %status
}

define internal void @wake(ptr %pool, i64 %number) noinline {
entry:
  %threads = load i64, ptr %pool
  %exists = icmp slt i64 %number, %threads
  br i1 %exists, label %look, label %done

look:  ; an exchange would take the cache line from a thread that is at work
  %share = call ptr @share(ptr %pool, i64 %number)
  %is_asleep = getelementptr %Share, ptr %share, i64 0, i32 2
  %seen = load atomic i32, ptr %is_asleep seq_cst, align 4
  %seems_awake = icmp eq i32 %seen, 0
  br i1 %seems_awake, label %done, label %knock

knock:
  %was_asleep = atomicrmw xchg ptr %is_asleep, i32 0 seq_cst
  %is_awake = icmp eq i32 %was_asleep, 0
  br i1 %is_awake, label %done, label %release

release:
  %lock.at = getelementptr %Share, ptr %share, i64 0, i32 3
  %lock = load ptr, ptr %lock.at
  call void @PyThread_release_lock(ptr %lock)
  br label %done

done:
  ret void
}

define internal ptr @share(ptr %pool, i64 %number) alwaysinline {
  %shares.at = getelementptr %Pool, ptr %pool, i64 0, i32 1
  %shares = load ptr, ptr %shares.at
  %share = getelementptr %Share, ptr %shares, i64 %number
  ret ptr %share
}

define internal void @relax() alwaysinline {
  RELAX
  ret void
}
