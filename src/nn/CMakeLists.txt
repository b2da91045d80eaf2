set(layers batch_norm concat conv2d custom custom_signature dropout flatten input linear loss
           normalised_conv pool sum upsample)
list(TRANSFORM layers REPLACE "(.+)" "layers/\\1.cpp")

millrace_library(millrace_nn
  SOURCES ${layers} frozen_statistics.cpp
          layer.cpp model.cpp models.cpp network.cpp optimizer.cpp parameter_groups.cpp
          state.cpp
  LINKS millrace_core)
