; Runs a model's steps on a team of threads. It is linked into every model, which defines
; @itc_steps, @itc_step_count, @itc_task_count, @itc_relax, @itc_save_modes and @itc_load_modes.
;
; Every member of the team walks all the steps. Tasks are numbered across steps and runs, and each
; member owns an equal range of a step's tasks, so that it rereads what it wrote in the step before.
; A member that runs out takes from the others. A step ends when its tasks are done, not when all
; members arrive, so a thread that has no core holds nobody up. Member 0 is the caller.
;
; A step without tasks is a jump. Its arguments are a distance, and the slot of a byte that keeps it
; from being taken, or -1. A run ends at a jump, and the caller starts another where that leads, so
; a member that is late never has to know which way a branch went.

; A kernel takes the slot table, its arguments' slot numbers, a task, scratch and a failure code.
%Step = type { ptr, ptr, i64 }                  ; kernel, slot numbers, tasks

; Whatever is written during a run has 128 bytes to itself.
%Member = type { i64, ptr, i64, i64, [96 x i8] } ; next unclaimed task, team, number, thread
; Where sizes vary, the team owns its arena and scratch.
%Memory = type { ptr, i64, [64 x i8] }          ; start, bytes
%Team = type {
  i64, [120 x i8],                              ; 0: tasks done
  i64, i64, i64, [13 x i64],                    ; 2: the latest run, 3: sleepers, 4: stopping,
                                                ; 5: the caller's floating-point modes
  i64, ptr, ptr, i64, i64, i32, %Memory,        ; 6: size, 7: slots, 8: scratch, 9: scratch bytes,
                                                ; 10: tasks per run, 11: failure, 12: memory
  [128 x i8], [128 x i8],                       ; 13: mutex, 14: condition
  [0 x %Member]                                 ; 15
}

declare ptr @aligned_alloc(i64, i64)
declare void @free(ptr)
declare ptr @mmap(ptr, i64, i32, i32, i32, i64)
declare i32 @munmap(ptr, i64)
declare i32 @madvise(ptr, i64, i32)
declare i32 @sched_yield()
declare i32 @clock_gettime(i32, ptr)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_join(i64, ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)

; Run what is left of one member's share of a step, whose first task has the number %first.
define internal void @drain(ptr %team, ptr %step, i64 %first, i64 %owner, ptr %scratch) nounwind {
entry:
  %kernel = load ptr, ptr %step
  %arguments.at = getelementptr %Step, ptr %step, i32 0, i32 1
  %arguments = load ptr, ptr %arguments.at
  %tasks.at = getelementptr %Step, ptr %step, i32 0, i32 2
  %tasks = load i64, ptr %tasks.at
  %size.at = getelementptr %Team, ptr %team, i32 0, i32 6
  %size = load i64, ptr %size.at
  %slots.at = getelementptr %Team, ptr %team, i32 0, i32 7
  %slots = load ptr, ptr %slots.at
  %failure = getelementptr %Team, ptr %team, i32 0, i32 11
  %next = getelementptr %Team, ptr %team, i32 0, i32 15, i64 %owner
  ; The share starts at ceil(owner * tasks / size).
  %rounding = sub i64 %size, 1
  %scaled = mul i64 %owner, %tasks
  %scaled.start = add i64 %scaled, %rounding
  %scaled.stop = add i64 %scaled.start, %tasks
  %own.start = udiv i64 %scaled.start, %size
  %own.stop = udiv i64 %scaled.stop, %size
  %start = add i64 %first, %own.start
  %stop = add i64 %first, %own.stop
  br label %look
look:
  %ran = phi i64 [ 0, %entry ], [ %ran, %claim ], [ %ran.more, %work ]
  %seen = load atomic i64, ptr %next monotonic, align 8
  %candidate = call i64 @llvm.umax.i64(i64 %seen, i64 %start)
  %available = icmp ult i64 %candidate, %stop
  br i1 %available, label %claim, label %empty
claim:
  %after = add i64 %candidate, 1
  %exchange = cmpxchg ptr %next, i64 %seen, i64 %after monotonic monotonic
  %won = extractvalue { i64, i1 } %exchange, 1
  br i1 %won, label %work, label %look
work:
  %task = sub i64 %candidate, %first
  call void %kernel(ptr %slots, ptr %arguments, i64 %task, ptr %scratch, ptr %failure)
  %ran.more = add i64 %ran, 1
  br label %look
empty:
  %idle = icmp eq i64 %ran, 0
  br i1 %idle, label %exit, label %report
report:
  %before = atomicrmw add ptr %team, i64 %ran release
  br label %exit
exit:
  ret void
}

; Wait until %goal tasks are done. After a few microseconds, offer the core to whoever is working.
define internal void @await(ptr %team, i64 %goal) nounwind {
entry:
  br label %look
look:
  %spins = phi i64 [ 0, %entry ], [ %spins.more, %spin ], [ %spins, %yield ]
  %done = load atomic i64, ptr %team acquire, align 8
  %reached = icmp uge i64 %done, %goal
  br i1 %reached, label %exit, label %wait
wait:
  %patient = icmp ult i64 %spins, 1000
  br i1 %patient, label %spin, label %yield
spin:
  call void @itc_relax()
  %spins.more = add i64 %spins, 1
  br label %look
yield:
  %yielded = call i32 @sched_yield()
  br label %look
exit:
  ret void
}

; The kernel that gives a size, in its second slot, the value in the buffer of its first.
define void @itc_team_bind(ptr %slots, ptr %arguments, i64 %task, ptr %scratch, ptr %failure) nounwind {
  %source = load i32, ptr %arguments
  %target.at = getelementptr i32, ptr %arguments, i64 1
  %target = load i32, ptr %target.at
  %buffer.at = getelementptr ptr, ptr %slots, i32 %source
  %buffer = load ptr, ptr %buffer.at
  %size = load i64, ptr %buffer
  %size.at = getelementptr i64, ptr %slots, i32 %target
  store i64 %size, ptr %size.at
  ret void
}

; Take part in a run, and give the step at which it ends. A run is its number, followed by 24 bits
; for its first step. Unless %times is null, note the time around each step.
define internal i64 @walk(ptr %team, i64 %member, i64 %run, ptr %times) nounwind {
entry:
  %start = and i64 %run, 16777215
  %runs = lshr i64 %run, 24
  %size.at = getelementptr %Team, ptr %team, i32 0, i32 6
  %size = load i64, ptr %size.at
  %scratches.at = getelementptr %Team, ptr %team, i32 0, i32 8
  %scratches = load ptr, ptr %scratches.at
  %bytes.at = getelementptr %Team, ptr %team, i32 0, i32 9
  %bytes = load i64, ptr %bytes.at
  %offset = mul i64 %member, %bytes
  %scratch = getelementptr i8, ptr %scratches, i64 %offset
  %per.run.at = getelementptr %Team, ptr %team, i32 0, i32 10
  %per.run = load i64, ptr %per.run.at
  %origin = mul i64 %runs, %per.run
  %count = load i64, ptr @itc_step_count
  %is.worker = icmp ne i64 %member, 0
  %untimed = icmp eq ptr %times, null
  br label %next
next:
  %number = phi i64 [ %start, %entry ], [ %number.next, %finish ], [ %number.next, %alone ]
  %first = phi i64 [ %origin, %entry ], [ %goal, %finish ], [ %goal, %alone ]
  br i1 %untimed, label %check, label %stamp
stamp:
  %time = getelementptr [2 x i64], ptr %times, i64 %number
  %stamped = call i32 @clock_gettime(i32 4, ptr %time) ; CLOCK_MONOTONIC_RAW
  br label %check
check:
  %over = icmp eq i64 %number, %count
  br i1 %over, label %exit, label %begin
begin:
  %step = getelementptr %Step, ptr @itc_steps, i64 %number
  %tasks.at = getelementptr %Step, ptr %step, i32 0, i32 2
  %tasks = load i64, ptr %tasks.at
  %goal = add i64 %first, %tasks
  %number.next = add i64 %number, 1
  ; A lone task stays with the caller, whose cache holds the small tensors around it.
  switch i64 %tasks, label %share [ i64 0, label %exit  i64 1, label %single ]
single:
  br i1 %is.worker, label %finish, label %alone
alone:
  %kernel = load ptr, ptr %step
  %arguments.at = getelementptr %Step, ptr %step, i32 0, i32 1
  %arguments = load ptr, ptr %arguments.at
  %slots.at = getelementptr %Team, ptr %team, i32 0, i32 7
  %slots = load ptr, ptr %slots.at
  %failure = getelementptr %Team, ptr %team, i32 0, i32 11
  call void %kernel(ptr %slots, ptr %arguments, i64 0, ptr %scratch, ptr %failure)
  ; Nobody else counts during a lone step, so a plain store reports it, and does not stall.
  store atomic i64 %goal, ptr %team release, align 8
  br label %next
share:
  %turn = phi i64 [ 0, %begin ], [ %turn.next, %share ]
  %unwrapped = add i64 %member, %turn
  %owner = urem i64 %unwrapped, %size
  call void @drain(ptr %team, ptr %step, i64 %first, i64 %owner, ptr %scratch)
  %turn.next = add i64 %turn, 1
  %more = icmp ult i64 %turn.next, %size
  br i1 %more, label %share, label %finish
finish:
  call void @await(ptr %team, i64 %goal)
  br label %next
exit:
  ret i64 %number
}

; A worker: spin for about 0.25 ms in case another call follows, then sleep until one does.
define internal ptr @serve(ptr %self) nounwind {
entry:
  %team.at = getelementptr %Member, ptr %self, i32 0, i32 1
  %team = load ptr, ptr %team.at
  %member.at = getelementptr %Member, ptr %self, i32 0, i32 2
  %member = load i64, ptr %member.at
  %runs = getelementptr %Team, ptr %team, i32 0, i32 2
  %sleepers = getelementptr %Team, ptr %team, i32 0, i32 3
  %stopping = getelementptr %Team, ptr %team, i32 0, i32 4
  %mutex = getelementptr %Team, ptr %team, i32 0, i32 13
  %condition = getelementptr %Team, ptr %team, i32 0, i32 14
  br label %look
look:
  %served = phi i64 [ 0, %entry ], [ %served, %spin ], [ %served, %wake ], [ %started, %work ]
  %spins = phi i64 [ 0, %entry ], [ %spins.more, %spin ], [ 0, %wake ], [ 0, %work ]
  %started = load atomic i64, ptr %runs acquire, align 8
  %quiet = icmp eq i64 %started, %served
  br i1 %quiet, label %spin, label %called
spin:
  call void @itc_relax()
  %spins.more = add i64 %spins, 1
  %patient = icmp ult i64 %spins, 10000
  br i1 %patient, label %look, label %doze
doze:
  %locked = call i32 @pthread_mutex_lock(ptr %mutex)
  %asleep = atomicrmw add ptr %sleepers, i64 1 seq_cst
  br label %recheck
recheck:
  %latest = load atomic i64, ptr %runs seq_cst, align 8
  %still.quiet = icmp eq i64 %latest, %served
  br i1 %still.quiet, label %sleep, label %wake
sleep:
  %slept = call i32 @pthread_cond_wait(ptr %condition, ptr %mutex)
  br label %recheck
wake:
  %awake = atomicrmw sub ptr %sleepers, i64 1 seq_cst
  %unlocked = call i32 @pthread_mutex_unlock(ptr %mutex)
  br label %look
called:
  %stop = load atomic i64, ptr %stopping acquire, align 8
  %go = icmp eq i64 %stop, 0
  br i1 %go, label %work, label %exit
work:
  %modes = getelementptr %Team, ptr %team, i32 0, i32 5
  call void @itc_load_modes(ptr %modes)
  %end = call i64 @walk(ptr %team, i64 %member, i64 %started, ptr null)
  br label %look
exit:
  ret ptr null
}

; Tell the workers that a run has started at that step, and give the run.
define internal i64 @announce(ptr %team, i64 %start) nounwind {
entry:
  %latest.at = getelementptr %Team, ptr %team, i32 0, i32 2
  %latest = load atomic i64, ptr %latest.at monotonic, align 8
  %earlier = lshr i64 %latest, 24
  %runs = add i64 %earlier, 1
  %shifted = shl i64 %runs, 24
  %run = or i64 %shifted, %start
  ; The tasks that earlier runs jumped over count as done.
  %per.run = load i64, ptr @itc_task_count
  %origin = mul i64 %runs, %per.run
  store atomic i64 %origin, ptr %team release, align 8
  store atomic i64 %run, ptr %latest.at seq_cst, align 8
  %sleepers.at = getelementptr %Team, ptr %team, i32 0, i32 3
  %sleepers = load atomic i64, ptr %sleepers.at seq_cst, align 8
  %none = icmp eq i64 %sleepers, 0
  br i1 %none, label %exit, label %wake
wake:
  %mutex = getelementptr %Team, ptr %team, i32 0, i32 13
  %condition = getelementptr %Team, ptr %team, i32 0, i32 14
  %locked = call i32 @pthread_mutex_lock(ptr %mutex)
  %unlocked = call i32 @pthread_mutex_unlock(ptr %mutex)
  %woken = call i32 @pthread_cond_broadcast(ptr %condition)
  br label %exit
exit:
  ret i64 %run
}

; A team of %size members, each with %bytes of %scratch, or null if there is no memory for it.
; If a thread cannot be started, the others do its share.
define ptr @itc_team_create(i64 %size, ptr %slots, ptr %scratch, i64 %bytes) nounwind {
entry:
  %end = getelementptr %Team, ptr null, i32 0, i32 15, i64 %size
  %length = ptrtoint ptr %end to i64
  %team = call ptr @aligned_alloc(i64 128, i64 %length)
  %failed = icmp eq ptr %team, null
  br i1 %failed, label %exit, label %fill
fill:
  call void @llvm.memset.p0.i64(ptr %team, i8 0, i64 %length, i1 false)
  %size.at = getelementptr %Team, ptr %team, i32 0, i32 6
  store i64 %size, ptr %size.at
  %slots.at = getelementptr %Team, ptr %team, i32 0, i32 7
  store ptr %slots, ptr %slots.at
  %scratch.at = getelementptr %Team, ptr %team, i32 0, i32 8
  store ptr %scratch, ptr %scratch.at
  %bytes.at = getelementptr %Team, ptr %team, i32 0, i32 9
  store i64 %bytes, ptr %bytes.at
  %per.run = load i64, ptr @itc_task_count
  %per.run.at = getelementptr %Team, ptr %team, i32 0, i32 10
  store i64 %per.run, ptr %per.run.at
  %mutex = getelementptr %Team, ptr %team, i32 0, i32 13
  %mutex.made = call i32 @pthread_mutex_init(ptr %mutex, ptr null)
  %condition = getelementptr %Team, ptr %team, i32 0, i32 14
  %condition.made = call i32 @pthread_cond_init(ptr %condition, ptr null)
  br label %next
next:
  %member = phi i64 [ 1, %fill ], [ %member.next, %start ]
  %more = icmp ult i64 %member, %size
  br i1 %more, label %start, label %exit
start:
  %self = getelementptr %Team, ptr %team, i32 0, i32 15, i64 %member
  %team.at = getelementptr %Member, ptr %self, i32 0, i32 1
  store ptr %team, ptr %team.at
  %member.at = getelementptr %Member, ptr %self, i32 0, i32 2
  store i64 %member, ptr %member.at
  %thread.at = getelementptr %Member, ptr %self, i32 0, i32 3
  %error = call i32 @pthread_create(ptr %thread.at, ptr null, ptr @serve, ptr %self)
  %running = icmp eq i32 %error, 0
  %thread = load i64, ptr %thread.at
  %joinable = select i1 %running, i64 %thread, i64 0
  store i64 %joinable, ptr %thread.at
  %member.next = add i64 %member, 1
  br label %next
exit:
  ret ptr %team
}

define internal void @release(ptr %team) nounwind {
entry:
  %start.at = getelementptr %Team, ptr %team, i32 0, i32 12, i32 0
  %bytes.at = getelementptr %Team, ptr %team, i32 0, i32 12, i32 1
  %start = load ptr, ptr %start.at
  %bytes = load i64, ptr %bytes.at
  %held = icmp ne i64 %bytes, 0
  br i1 %held, label %unmap, label %exit
unmap:
  %unmapped = call i32 @munmap(ptr %start, i64 %bytes)
  store i64 0, ptr %bytes.at
  br label %exit
exit:
  ret void
}

; Between runs, make room for an arena and for each member's scratch. Give the arena, or null.
; The mapping only grows. It is larger than needed, but pages that no call touches cost nothing.
define ptr @itc_team_reserve(ptr %team, i64 %arena, i64 %scratch) nounwind {
entry:
  %start.at = getelementptr %Team, ptr %team, i32 0, i32 12, i32 0
  %bytes.at = getelementptr %Team, ptr %team, i32 0, i32 12, i32 1
  %size.at = getelementptr %Team, ptr %team, i32 0, i32 6
  %size = load i64, ptr %size.at
  %scratches = mul i64 %size, %scratch
  %needed = add i64 %arena, %scratches
  %held = load i64, ptr %bytes.at
  %enough = icmp ult i64 %needed, %held
  br i1 %enough, label %place, label %grow
grow:
  call void @release(ptr %team)
  %half = lshr i64 %needed, 1
  %ample = add i64 %needed, %half
  %is.large = icmp uge i64 %needed, 1048576
  %last = select i1 %is.large, i64 2097151, i64 65535 ; Whole huge pages, which Linux then aligns.
  %end = or i64 %ample, %last
  %bytes = add i64 %end, 1
  %mapped = call ptr @mmap(ptr null, i64 %bytes, i32 3, i32 34, i32 -1, i64 0) ; private, anonymous
  %failed = icmp eq ptr %mapped, inttoptr (i64 -1 to ptr)
  br i1 %failed, label %none, label %keep
keep:
  %advised = call i32 @madvise(ptr %mapped, i64 %bytes, i32 14) ; MADV_HUGEPAGE
  store ptr %mapped, ptr %start.at
  store i64 %bytes, ptr %bytes.at
  br label %place
place:
  %start = load ptr, ptr %start.at
  %scratch.at = getelementptr %Team, ptr %team, i32 0, i32 8
  store ptr %start, ptr %scratch.at
  %each.at = getelementptr %Team, ptr %team, i32 0, i32 9
  store i64 %scratch, ptr %each.at
  %result = getelementptr i8, ptr %start, i64 %scratches
  ret ptr %result
none:
  ret ptr null
}

; Run the model once. The result is 0, or the number of a run-time check that failed.
define i32 @itc_team_run(ptr %team, ptr %times) nounwind {
entry:
  %failure.at = getelementptr %Team, ptr %team, i32 0, i32 11
  store i32 0, ptr %failure.at
  ; Workers flush to zero as the caller does, or a result would depend on who ran which task.
  %modes = getelementptr %Team, ptr %team, i32 0, i32 5
  call void @itc_save_modes(ptr %modes)
  %count = load i64, ptr @itc_step_count
  %slots.at = getelementptr %Team, ptr %team, i32 0, i32 7
  %slots = load ptr, ptr %slots.at
  br label %start
start:
  %first = phi i64 [ 0, %entry ], [ %target, %jump ], [ %chosen, %test ]
  %run = call i64 @announce(ptr %team, i64 %first)
  %end = call i64 @walk(ptr %team, i64 0, i64 %run, ptr %times)
  %failure = load i32, ptr %failure.at
  %failed = icmp ne i32 %failure, 0
  %ended = icmp eq i64 %end, %count
  %over = or i1 %failed, %ended
  br i1 %over, label %exit, label %jump
jump:
  %arguments.at = getelementptr %Step, ptr @itc_steps, i64 %end, i32 1
  %arguments = load ptr, ptr %arguments.at
  %narrow = load i32, ptr %arguments
  %distance = sext i32 %narrow to i64
  %target = add i64 %end, %distance
  %slot.at = getelementptr i32, ptr %arguments, i64 1
  %slot = load i32, ptr %slot.at
  %always = icmp slt i32 %slot, 0
  br i1 %always, label %start, label %test
test:
  %buffer.at = getelementptr ptr, ptr %slots, i32 %slot
  %buffer = load ptr, ptr %buffer.at
  %byte = load i8, ptr %buffer
  %taken = icmp eq i8 %byte, 0
  %following = add i64 %end, 1
  %chosen = select i1 %taken, i64 %target, i64 %following
  br label %start
exit:
  ret i32 %failure
}

define void @itc_team_destroy(ptr %team) nounwind {
entry:
  %stopping = getelementptr %Team, ptr %team, i32 0, i32 4
  store atomic i64 1, ptr %stopping release, align 8
  %run = call i64 @announce(ptr %team, i64 0)
  %size.at = getelementptr %Team, ptr %team, i32 0, i32 6
  %size = load i64, ptr %size.at
  br label %next
next:
  %member = phi i64 [ 1, %entry ], [ %member.next, %find ], [ %member.next, %join ]
  %more = icmp ult i64 %member, %size
  br i1 %more, label %find, label %exit
find:
  %member.next = add i64 %member, 1
  %thread.at = getelementptr %Team, ptr %team, i32 0, i32 15, i64 %member, i32 3
  %thread = load i64, ptr %thread.at
  %absent = icmp eq i64 %thread, 0
  br i1 %absent, label %next, label %join
join:
  %joined = call i32 @pthread_join(i64 %thread, ptr null)
  br label %next
exit:
  call void @release(ptr %team)
  call void @free(ptr %team)
  ret void
}
