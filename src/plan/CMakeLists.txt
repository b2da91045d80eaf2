millrace_library(millrace_plan
  SOURCES partition.cpp plan.cpp program.cpp request.cpp rows.cpp lower/code.cpp lower/emitter.cpp
          lower/events.cpp lower/layout.cpp lower/optimizer_segments.cpp lower/packing.cpp
          lower/parameters.cpp lower/segments.cpp lower/turns.cpp predict/predict.cpp predict/profile.cpp
          predict/profile_file.cpp predict/recording.cpp predict/simulator.cpp predict/timeline.cpp
          predict/tune.cpp predict/tune_cut.cpp predict/tune_reasons.cpp predict/work.cpp
          predict/data_sheets.cpp predict/remedies.cpp predict/tune_schedule.cpp
          schedule/built_in.cpp schedule/check.cpp schedule/period.cpp schedule/search.cpp
          schedule/order.cpp schedule/text.cpp verify/code.cpp verify/order.cpp verify/structure.cpp
  LINKS millrace_nn)
