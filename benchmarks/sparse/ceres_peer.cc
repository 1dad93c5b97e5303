// The problems of problems.py in Ceres, with automatic derivatives, as its own examples have them.
#include <ceres/ceres.h>
#include <ceres/rotation.h>

#include <Eigen/Geometry>
#include <algorithm>

struct Reprojection {
  const double* pixel;
  template <class T>
  bool operator()(const T* camera, const T* point, T* r) const {
    T q[3];
    ceres::AngleAxisRotatePoint(camera, point, q);
    const T depth = q[2] + camera[5], x = -(q[0] + camera[3]) / depth, y = -(q[1] + camera[4]) / depth;
    const T s = x * x + y * y, scale = camera[6] * (1.0 + s * (camera[7] + camera[8] * s));
    r[0] = scale * x - pixel[0];
    r[1] = scale * y - pixel[1];
    return true;
  }
};

template <int N, class T>
bool Whiten(const double* root, const T* error, T* r) {
  for (int i = 0; i < N; ++i) {
    r[i] = T(0);
    for (int j = i; j < N; ++j) r[i] += root[N * i + j] * error[j];
  }
  return true;
}

struct Edge2d {
  const double *measured, *root;
  template <class T>
  bool operator()(const T* a, const T* b, T* r) const {
    const T c = cos(a[2]), s = sin(a[2]), dx = b[0] - a[0], dy = b[1] - a[1];
    const T u = c * dx + s * dy - measured[0], v = c * dy - s * dx - measured[1];
    const double mc = std::cos(measured[2]), ms = std::sin(measured[2]);
    const T x = mc * u + ms * v, y = mc * v - ms * u, angle = b[2] - a[2] - measured[2];
    const T half = angle / 2.0 - M_PI * floor((angle + M_PI) / (2 * M_PI));
    const T ratio = abs(half) < 1e-4 ? 1.0 - half * half / 3.0 : half / tan(half);
    const T error[] = {ratio * x + half * y, ratio * y - half * x, 2.0 * half};
    return Whiten<3>(root, error, r);
  }
};

struct Edge3d {
  const double *measured, *root;
  template <class T>
  bool operator()(const T* a, const T* b, T* r) const {
    using Vector = Eigen::Matrix<T, 3, 1>;
    using Turn = Eigen::Quaternion<T>;
    const Turn back = Turn(a + 3).conjugate();
    const Turn undone = Eigen::Quaterniond(measured + 3).normalized().conjugate().cast<T>();
    const Vector shift =
        undone * (back * (Vector(b) - Vector(a)) - Eigen::Vector3d(measured).cast<T>());
    const Turn turn = undone * back * Turn(b + 3);
    const T sine = sqrt(turn.vec().squaredNorm() + 1e-30), half = atan(sine / turn.w());
    const Vector vector = turn.vec() * (2.0 * half / sine), turned = vector.cross(shift);
    const T bend = abs(half) < 1e-3 ? T(1.0 / 12) : (1.0 - half / tan(half)) / (4.0 * half * half);
    Eigen::Matrix<T, 6, 1> error;
    error << shift - turned * T(0.5) + vector.cross(turned) * bend, vector;
    return Whiten<6>(root, error.data(), r);
  }
};

// `width` is that of a pose, or 9 for a bundle adjustment, whose points are in `second`.
// The results are the seconds that solving took, the cost and the steps.
extern "C" void solve(int width, int count, const int* i, const int* j, double* first,
                      double* second, const double* data, const double* roots, int threads,
                      double* results) {
  ceres::Problem problem;
  for (int k = 0; k < count; ++k) {
    ceres::CostFunction* cost;
    if (width == 9) {
      cost = new ceres::AutoDiffCostFunction<Reprojection, 2, 9, 3>(new Reprojection{data + 2 * k});
    } else if (width == 3) {
      cost = new ceres::AutoDiffCostFunction<Edge2d, 3, 3, 3>(new Edge2d{data + 3 * k, roots + 9 * k});
    } else {
      cost = new ceres::AutoDiffCostFunction<Edge3d, 6, 7, 7>(new Edge3d{data + 7 * k, roots + 36 * k});
    }
    double* other = width == 9 ? second + 3 * j[k] : first + width * j[k];
    problem.AddResidualBlock(cost, nullptr, first + width * i[k], other);
  }
  if (width == 7) {
    auto* manifold =
        new ceres::ProductManifold<ceres::EuclideanManifold<3>, ceres::EigenQuaternionManifold>;
    std::vector<double*> poses;
    problem.GetParameterBlocks(&poses);
    for (double* pose : poses) {
      Eigen::Map<Eigen::Quaterniond>(pose + 3).normalize();
      problem.SetManifold(pose, manifold);
    }
  }
  if (width != 9) problem.SetParameterBlockConstant(first);
  ceres::Solver::Options options;
  options.linear_solver_type = width == 9 ? ceres::DENSE_SCHUR : ceres::SPARSE_NORMAL_CHOLESKY;
  options.max_num_iterations = 200;
  options.num_threads = threads;
  ceres::Solver::Summary summary;
  ceres::Solve(options, &problem, &summary);
  results[0] = summary.total_time_in_seconds;
  results[1] = summary.final_cost;
  results[2] = summary.iterations.size() - 1;
}
