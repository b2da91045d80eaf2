#pragma once

// The whole public API.

#include <millrace/checkpoint.hpp>
#include <millrace/classifier.hpp>
#include <millrace/data.hpp>
#include <millrace/device.hpp>
#include <millrace/ensemble.hpp>
#include <millrace/error.hpp>
#include <millrace/layer.hpp>
#include <millrace/measure.hpp>
#include <millrace/model.hpp>
#include <millrace/models.hpp>
#include <millrace/monitor.hpp>
#include <millrace/onnx.hpp>
#include <millrace/optimizer.hpp>
#include <millrace/placement.hpp>
#include <millrace/plan.hpp>
#include <millrace/planner.hpp>
#include <millrace/processes.hpp>
#include <millrace/report.hpp>
#include <millrace/safetensors.hpp>
#include <millrace/scaling.hpp>
#include <millrace/selftest.hpp>
#include <millrace/tensor.hpp>
#include <millrace/trainer.hpp>
#include <millrace/training.hpp>
