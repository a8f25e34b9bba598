; The functions that model.h declares. library.py fills in the names after dollar signs.

%Model = type { ptr, ptr, i32, [$slot_count x ptr], [2 x [$state_bytes x i8]] }
; team, memory, running, slots, the state and the next

; Where each constant lies in the weights, and then each buffer in the arena.
@offsets = private constant [$offset_count x i64] [$offsets]
@messages = private constant [$message_count x ptr] [$message_table]
$messages

declare ptr @calloc(i64, i64)

; These two run before the CPU is known to have the target's instructions.
attributes #1 = { nounwind "target-features"="$baseline" }

define i32 @PREFIX_create(i32 %threads, ptr %result) #1 {
entry:
  %nowhere = icmp eq ptr %result, null
  br i1 %nowhere, label %invalid, label %count
count:
  store ptr null, ptr %result
  %in.range = icmp ule i32 %threads, $most_threads
  br i1 %in.range, label %cpu, label %invalid
cpu:
  %fits = call i1 @cpu_fits()
  br i1 %fits, label %build, label %unfit
build:
  %code = call i32 @build(i32 %threads, ptr %result)
  ret i32 %code
invalid:
  ret i32 $INVALID_ARGUMENT
unfit:
  ret i32 $UNSUPPORTED_CPU
}

define ptr @PREFIX_error_message(i32 %code) #1 {
  %known = call i32 @llvm.umin.i32(i32 %code, i32 $last_message)
  %message.at = getelementptr ptr, ptr @messages, i32 %known
  %message = load ptr, ptr %message.at
  ret ptr %message
}

define internal i32 @build(i32 %threads, ptr %result) nounwind {
entry:
  %unset = icmp eq i32 %threads, 0
  %asked = zext i32 %threads to i64
  %wanted = select i1 %unset, i64 $default_threads, i64 %asked
  %size = call i64 @llvm.umin.i64(i64 %wanted, i64 $most_tasks)
  %scratches = mul i64 %size, $scratch_bytes
  %used = add i64 %scratches, $arena_bytes
  %padded = add i64 %used, $alignment
  %bytes = and i64 %padded, -$alignment
  %memory = call ptr @aligned_alloc(i64 $alignment, i64 %bytes)
  %model.bytes = ptrtoint ptr getelementptr (%Model, ptr null, i32 1) to i64
  %model = call ptr @calloc(i64 1, i64 %model.bytes)
  %no.memory = icmp eq ptr %memory, null
  %no.model = icmp eq ptr %model, null
  %short = or i1 %no.memory, %no.model
  br i1 %short, label %failed, label %clear
clear:
  %advised = call i32 @madvise(ptr %memory, i64 %bytes, i32 14) ; MADV_HUGEPAGE
  call void @llvm.memset.p0.i64(ptr %memory, i8 0, i64 %bytes, i1 false)
  %memory.at = getelementptr %Model, ptr %model, i32 0, i32 1
  store ptr %memory, ptr %memory.at
  %slots = getelementptr %Model, ptr %model, i32 0, i32 3
  %own.slots = getelementptr ptr, ptr %slots, i64 $tensor_count
  br label %next
next:
  %number = phi i64 [ 0, %clear ], [ %number.next, %place ]
  %more = icmp ult i64 %number, $offset_count
  br i1 %more, label %place, label %start
place:
  %is.constant = icmp ult i64 %number, $constant_count
  %base = select i1 %is.constant, ptr @weights, ptr %memory
  %offset.at = getelementptr i64, ptr @offsets, i64 %number
  %offset = load i64, ptr %offset.at
  %buffer = getelementptr i8, ptr %base, i64 %offset
  %slot = getelementptr ptr, ptr %own.slots, i64 %number
  store ptr %buffer, ptr %slot
  %number.next = add i64 %number, 1
  br label %next
start:
  %scratch = getelementptr i8, ptr %memory, i64 $arena_bytes
  %team = call ptr @itc_team_create(i64 %size, ptr %slots, ptr %scratch, i64 $scratch_bytes)
  %no.team = icmp eq ptr %team, null
  br i1 %no.team, label %failed, label %done
done:
  store ptr %team, ptr %model
  %state = getelementptr %Model, ptr %model, i32 0, i32 4
  %initial = getelementptr i8, ptr @weights, i64 $initial_state
  %saved = getelementptr i8, ptr %initial, i64 $state_bytes
  call void @llvm.memcpy.p0.p0.i64(ptr %state, ptr %saved, i64 $state_bytes, i1 false)
  store ptr %model, ptr %result
  ret i32 $OK
failed:
  call void @free(ptr %memory)
  call void @free(ptr %model)
  ret i32 $OUT_OF_MEMORY
}

define i32 @PREFIX_run(ptr %model$parameters) nounwind {
entry:
  $check_arguments
  %running = getelementptr %Model, ptr %model, i32 0, i32 2
  %was.running = atomicrmw xchg ptr %running, i32 1 acquire
  %free = icmp eq i32 %was.running, 0
  br i1 %free, label %run, label %busy
run:
  %state = getelementptr %Model, ptr %model, i32 0, i32 4
  $store_arguments
  %team = load ptr, ptr %model
  %slots = getelementptr %Model, ptr %model, i32 0, i32 3
  %fit = $fit
  %fits = icmp eq i32 %fit, 0
  br i1 %fits, label %compute, label %finish
compute:
  %ran = call i32 @itc_team_run(ptr %team, ptr null)
  %passed = icmp eq i32 %ran, 0
  br i1 %passed, label %advance, label %finish
advance:
  %following = getelementptr i8, ptr %state, i64 $state_bytes
  call void @llvm.memcpy.p0.p0.i64(ptr %state, ptr %following, i64 $state_bytes, i1 false)
  br label %finish
finish:
  %check = phi i32 [ %fit, %run ], [ %ran, %compute ], [ 0, %advance ]
  store atomic i32 0, ptr %running release, align 4
  %code = call i32 @error_code(i32 %check)
  ret i32 %code
busy:
  ret i32 $BUSY
invalid:
  ret i32 $INVALID_ARGUMENT
}

define void @PREFIX_found_sizes(ptr %model, ptr %sizes) nounwind {
  %found = getelementptr %Model, ptr %model, i32 0, i32 3, i64 $first_found
  call void @llvm.memcpy.p0.p0.i64(ptr %sizes, ptr %found, i64 $found_bytes, i1 false)
  ret void
}

define void @PREFIX_reset(ptr %model) nounwind {
entry:
  %absent = icmp eq ptr %model, null
  br i1 %absent, label %exit, label %copy
copy:
  %state = getelementptr %Model, ptr %model, i32 0, i32 4
  %initial = getelementptr i8, ptr @weights, i64 $initial_state
  call void @llvm.memcpy.p0.p0.i64(ptr %state, ptr %initial, i64 $state_bytes, i1 false)
  br label %exit
exit:
  ret void
}

; From the number of a check that failed, or 0, or a negative one for a lack of memory.
define internal i32 @error_code(i32 %check) #1 {
  %failed = icmp sgt i32 %check, 0
  %failure = add i32 %check, $last_error
  %passed = icmp eq i32 %check, 0
  %other = select i1 %passed, i32 $OK, i32 $OUT_OF_MEMORY
  %code = select i1 %failed, i32 %failure, i32 %other
  ret i32 %code
}

define void @PREFIX_destroy(ptr %model) nounwind {
entry:
  %absent = icmp eq ptr %model, null
  br i1 %absent, label %exit, label %release
release:
  %team = load ptr, ptr %model
  call void @itc_team_destroy(ptr %team)
  %memory.at = getelementptr %Model, ptr %model, i32 0, i32 1
  %memory = load ptr, ptr %memory.at
  call void @free(ptr %memory)
  call void @free(ptr %model)
  br label %exit
exit:
  ret void
}
