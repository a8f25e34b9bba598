; The two loops that see every value in calibration. Both walk `[rows, channels]` floats, with at
; least one of each. Extents are arguments, so that one copy serves every layer.

; Lowers `least` and raises `most` to each channel's extremes. Counts the values that are below
; `low` or above `high`, and sums the squares of their distances. A NaN makes those sums NaN.
define void @survey(
    ptr noalias %values, i64 %rows, i64 %channels, ptr noalias %low, ptr noalias %high,
    ptr noalias %least, ptr noalias %most, ptr noalias %count_below, ptr noalias %squares_below,
    ptr noalias %count_above, ptr noalias %squares_above) {
entry:
  br label %each_row
each_row:
  %row = phi i64 [0, %entry], [%next_row, %row_done]
  %start = mul i64 %row, %channels
  %row_values = getelementptr float, ptr %values, i64 %start
  br label %each_channel
each_channel:
  %channel = phi i64 [0, %each_row], [%next_channel, %each_channel]
  %value = call float @at(ptr %row_values, i64 %channel)
  %old_least = call float @at(ptr %least, i64 %channel)
  %is_less = fcmp olt float %value, %old_least
  %new_least = select i1 %is_less, float %value, float %old_least
  call void @put(ptr %least, i64 %channel, float %new_least)
  %old_most = call float @at(ptr %most, i64 %channel)
  %is_more = fcmp ogt float %value, %old_most
  %new_most = select i1 %is_more, float %value, float %old_most
  call void @put(ptr %most, i64 %channel, float %new_most)
  %floor = call float @at(ptr %low, i64 %channel)
  %below = fsub float %floor, %value
  call void @note(ptr %count_below, ptr %squares_below, i64 %channel, float %below)
  %ceiling = call float @at(ptr %high, i64 %channel)
  %above = fsub float %value, %ceiling
  call void @note(ptr %count_above, ptr %squares_above, i64 %channel, float %above)
  %next_channel = add nuw i64 %channel, 1
  %more_channels = icmp ult i64 %next_channel, %channels
  br i1 %more_channels, label %each_channel, label %row_done
row_done:
  %next_row = add nuw i64 %row, 1
  %more_rows = icmp ult i64 %next_row, %rows
  br i1 %more_rows, label %each_row, label %done
done:
  ret void
}

; Adds 1 to bin `ceil(value * gain)` of each value's channel. `zero_bins` points to bin 0 of the
; first channel, and the gains must keep every value within its channel's `bins`.
define void @count(
    ptr noalias %values, i64 %rows, i64 %channels, ptr noalias %gains,
    ptr noalias %zero_bins, i64 %bins, ptr noalias %places) {
entry:
  br label %each_row
each_row:
  %row = phi i64 [0, %entry], [%next_row, %row_done]
  %start = mul i64 %row, %channels
  %row_values = getelementptr float, ptr %values, i64 %start
  br label %find_places
; Finding the bins is a loop of its own, so that it becomes vector code.
find_places:
  %channel = phi i64 [0, %each_row], [%next_channel, %find_places]
  %value = call float @at(ptr %row_values, i64 %channel)
  %gain = call float @at(ptr %gains, i64 %channel)
  %scaled = fmul float %value, %gain
  %edge = call float @llvm.ceil.f32(float %scaled)
  %narrow_bin = fptosi float %edge to i32
  %bin = sext i32 %narrow_bin to i64
  %first = mul i64 %channel, %bins
  %found = add i64 %first, %bin
  %found_slot = getelementptr i64, ptr %places, i64 %channel
  store i64 %found, ptr %found_slot
  %next_channel = add nuw i64 %channel, 1
  %more_channels = icmp ult i64 %next_channel, %channels
  br i1 %more_channels, label %find_places, label %add_ones
add_ones:
  %index = phi i64 [0, %find_places], [%next_index, %add_ones]
  %slot = getelementptr i64, ptr %places, i64 %index
  %place = load i64, ptr %slot
  %counter = getelementptr i64, ptr %zero_bins, i64 %place
  %old = load i64, ptr %counter
  %new = add i64 %old, 1
  store i64 %new, ptr %counter
  %next_index = add nuw i64 %index, 1
  %more_places = icmp ult i64 %next_index, %channels
  br i1 %more_places, label %add_ones, label %row_done
row_done:
  %next_row = add nuw i64 %row, 1
  %more_rows = icmp ult i64 %next_row, %rows
  br i1 %more_rows, label %each_row, label %done
done:
  ret void
}

define private void @note(ptr %counts, ptr %squares, i64 %channel, float %distance) alwaysinline {
  %passes = fcmp ugt float %distance, 0.0
  %one = select i1 %passes, float 1.0, float 0.0
  %count = call float @at(ptr %counts, i64 %channel)
  %new_count = fadd float %count, %one
  call void @put(ptr %counts, i64 %channel, float %new_count)
  %excess = select i1 %passes, float %distance, float 0.0
  %square = fmul float %excess, %excess
  %sum = call float @at(ptr %squares, i64 %channel)
  %new_sum = fadd float %sum, %square
  call void @put(ptr %squares, i64 %channel, float %new_sum)
  ret void
}

define private float @at(ptr %array, i64 %index) alwaysinline {
  %address = getelementptr float, ptr %array, i64 %index
  %value = load float, ptr %address
  ret float %value
}

define private void @put(ptr %array, i64 %index, float %value) alwaysinline {
  %address = getelementptr float, ptr %array, i64 %index
  store float %value, ptr %address
  ret void
}

declare float @llvm.ceil.f32(float)
