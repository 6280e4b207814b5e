; The thread pool. One launch uses it at a time; a launch that finds it busy runs alone.
;
; Each thread has a share of the units, which keeps its data in its own cache from one launch to the
; next. It takes them a grain at a time, and then helps with the others' shares. An idle worker spins
; for a while before it sleeps. Threads and locks are CPython's, which are portable and need no GIL.

; One cache line each. The fields that Python sets are mirrored in pool.py.
%Share = type { i64, i64, i32, ptr, ptr, i64, [2 x i64] }  ; next, stop, is_asleep, lock, pool, number
%Pool = type {
  i64, ptr, ptr, i32, [4 x i64],       ; threads, shares, a lock that is never released, is_busy
  i64, i32, [6 x i64],                 ; launches so far, is_open
  ptr, ptr, i64, i32, [4 x i64],       ; run_units, arguments, grain, status
  i32                                  ; workers inside
}

declare i32 @PyThread_acquire_lock(ptr, i32)
declare i32 @PyThread_acquire_lock_timed(ptr, i64, i32)
declare void @PyThread_release_lock(ptr)

define i32 @launch(ptr %pool, ptr %run_units, ptr %arguments, i64 %units, i64 %grain) {
entry:
  %own_status = alloca i32
  %is_busy = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %was_busy = atomicrmw xchg ptr %is_busy, i32 1 acquire
  %is_ours = icmp eq i32 %was_busy, 0
  br i1 %is_ours, label %describe, label %alone

alone:
  store i32 0, ptr %own_status
  %result = call i32 %run_units(ptr %arguments, ptr %own_status, i64 0, i64 %units)
  ret i32 %result

describe:
  %threads = load i64, ptr %pool
  %run_units.at = getelementptr %Pool, ptr %pool, i64 0, i32 8
  %arguments.at = getelementptr %Pool, ptr %pool, i64 0, i32 9
  %grain.at = getelementptr %Pool, ptr %pool, i64 0, i32 10
  %status.at = getelementptr %Pool, ptr %pool, i64 0, i32 11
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
  %launches = getelementptr %Pool, ptr %pool, i64 0, i32 5
  %is_open = getelementptr %Pool, ptr %pool, i64 0, i32 6
  store atomic i32 1, ptr %is_open seq_cst, align 4
  atomicrmw add ptr %launches, i64 1 seq_cst
  call void @work(ptr %pool, i64 0)
  store atomic i32 0, ptr %is_open seq_cst, align 4
  %inside.at = getelementptr %Pool, ptr %pool, i64 0, i32 13
  br label %wait

wait:
  %spins = phi i64 [0, %open], [%spins.next, %rest], [%spins.next, %doze]
  %inside = load atomic i32, ptr %inside.at seq_cst, align 4
  %is_empty = icmp eq i32 %inside, 0
  br i1 %is_empty, label %done, label %rest

rest:
  %spins.next = add i64 %spins, 1
  call void @relax()
  %is_patient = icmp slt i64 %spins, SPINS
  br i1 %is_patient, label %wait, label %doze

doze:  ; the last worker may need this core
  %never.at = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %never = load ptr, ptr %never.at
  call i32 @PyThread_acquire_lock_timed(ptr %never, i64 20, i32 0)
  br label %wait

done:
  %status = load i32, ptr %status.at
  store atomic i32 0, ptr %is_busy release, align 4
  ret i32 %status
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
  %launches.at = getelementptr %Pool, ptr %pool, i64 0, i32 5
  %is_open.at = getelementptr %Pool, ptr %pool, i64 0, i32 6
  %inside = getelementptr %Pool, ptr %pool, i64 0, i32 13
  br label %watch

watch:
  %seen = phi i64 [0, %entry], [%seen, %rest], [%seen, %reconsider], [%seen, %sleep], [%launches, %leave]
  %spins = phi i64 [0, %entry], [%spins.next, %rest], [0, %reconsider], [0, %sleep], [0, %leave]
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
  atomicrmw sub ptr %inside, i32 1 seq_cst
  br label %watch
}

; Wakes two more threads, so that the cost of waking spreads over a tree, then runs all that is left.
define internal void @work(ptr %pool, i64 %number) noinline {
entry:
  %threads = load i64, ptr %pool
  %run_units.at = getelementptr %Pool, ptr %pool, i64 0, i32 8
  %arguments.at = getelementptr %Pool, ptr %pool, i64 0, i32 9
  %grain.at = getelementptr %Pool, ptr %pool, i64 0, i32 10
  %status.at = getelementptr %Pool, ptr %pool, i64 0, i32 11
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
  %ahead = add i64 %number, %visited
  %owner = urem i64 %ahead, %threads
  %share = call ptr @share(ptr %pool, i64 %owner)
  %stop.at = getelementptr %Share, ptr %share, i64 0, i32 1
  %stop = load i64, ptr %stop.at
  br label %look

look:
  %next = load atomic i64, ptr %share monotonic, align 8
  %has_more = icmp slt i64 %next, %stop
  br i1 %has_more, label %claim, label %move_on

claim:
  %first = atomicrmw add ptr %share, i64 %grain monotonic
  %is_won = icmp slt i64 %first, %stop
  br i1 %is_won, label %run, label %move_on

run:
  %last.whole = add i64 %first, %grain
  %last = call i64 @llvm.smin.i64(i64 %last.whole, i64 %stop)
  %status = call i32 %run_units(ptr %arguments, ptr %status.at, i64 %first, i64 %last)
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

define internal void @wake(ptr %pool, i64 %number) noinline {
entry:
  %threads = load i64, ptr %pool
  %exists = icmp slt i64 %number, %threads
  br i1 %exists, label %knock, label %done

knock:
  %share = call ptr @share(ptr %pool, i64 %number)
  %is_asleep = getelementptr %Share, ptr %share, i64 0, i32 2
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
