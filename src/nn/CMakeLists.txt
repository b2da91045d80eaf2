set(layers batch_norm concat conv2d custom custom_signature dropout flatten group_norm input
           linear loss multiply normalised_conv pointwise pool resample sum upsample)
list(TRANSFORM layers REPLACE "(.+)" "layers/\\1.cpp")

millrace_library(millrace_nn
  SOURCES ${layers} frozen_statistics.cpp
          layer.cpp model.cpp models.cpp network.cpp optimizer.cpp parameter_groups.cpp
          state.cpp
  LINKS millrace_core)
